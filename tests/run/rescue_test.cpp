#include <lockstep/report/detail/tensorboard.hpp>

#include <csignal>

#include "support/faults.hpp"
#include "support/jobs.hpp"
#include "support/line.hpp"

namespace rescue_test {
using namespace lockstep;
using namespace support;
using namespace std::chrono_literals;

/// State of the program's own, which can make a save slow or deadly.
struct Tally {
  std::int64_t count = 0;
  std::function<void()> when_rescued = [] {};

  std::int64_t state() const {
    if (std::uncaught_exceptions() > 0) when_rescued();
    return count;
  }
  void restore(std::int64_t saved) { count = saved; }
};

void misbehave(const std::string& trouble) {
  if (trouble == "throw") throw std::runtime_error("the disk is on fire");
  if (trouble == "refuse") throw OptionError("that will not do");
  if (trouble == "kill") std::raise(SIGKILL);
  if (trouble == "freeze") std::raise(SIGSTOP);
  std::this_thread::sleep_for(trouble == "stall" ? 10min : 5s);
}

/// Before its update, each step changes a little of everything that a checkpoint holds.
void train(const Group& group, const Json& job) {
  const std::filesystem::path folder = job["folder"].get<std::string>();
  Run run(group,
          quiet({.batch = 12,
                 .micro_batch = 2,
                 .length = steps(8),
                 .full_determinism = true,
                 .checkpoints = {.directory = folder / (group.is_main() ? "out" : job.value("others", "out")),
                                 .keep = 1},
                 .report = {.log = folder / "log", .tensorboard = folder / "events"},
                 .stop = {.after_steps = job.value("stop", 8)},
                 .shard_optimizer = job.value("shard", false),
                 .fingerprints = folder / "fingerprints"}));
  torch::nn::Dropout dropout;
  torch::nn::Sequential model(torch::nn::Linear(1, 4), torch::nn::BatchNorm1d(4), dropout,
                              torch::nn::Linear(4, 1));
  model->to(group.device());
  auto temperature = model->register_buffer("temperature", torch::ones({}, group.device()));
  torch::optim::AdamW optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);
  Tally tally;
  auto in_place = torch::ones({2}, group.device()), replaced = torch::ones({2}, group.device());
  std::vector<double> losses;
  run.add("tally", tally);
  run.add("in place", in_place);
  run.add("replaced", replaced);
  run.add("losses", losses);
  if (job.value("parts", false)) run.add_parts("parts", 6, [](std::int64_t index) { return index; });
  if (job.contains("in rescue") && group.is_main()) tally.when_rescued = [&] { misbehave(job["in rescue"]); };

  const auto at = [&](const std::string& place, std::int64_t step) {
    if (step != 6 || job.value("place", "pass") != place || group.rank() != job.value("culprit", -1)) return;
    if (job.value("once", true) && std::filesystem::exists(folder / "has failed")) return;
    write_file(folder / "has failed", "");
    std::this_thread::sleep_for(200ms);  // The others are through the latest collective.
    misbehave(job["trouble"]);
  };
  for (auto& step : run.steps(numbers(60))) {
    group.barrier();  // So that all have ended the step before, when one fails in this.
    tally.count += job.value("tally by rank", false) ? group.rank() : 1;
    in_place *= 1.1;
    replaced = replaced * 0.9;
    temperature *= 1.01;
    auto& options = optimizer.param_groups()[0].options();
    options.set_lr(options.get_lr() * 0.9);
    model->parameters()[1].requires_grad_(!model->parameters()[1].requires_grad());
    dropout->train(!dropout->is_training());
    if (job.value("decays", false)) model->parameters()[0].data().mul_(0.999);
    for (auto& ids : step) {
      const auto loss = model->forward(ids.unsqueeze(1) * temperature).square().mean();
      step.backward_mean(loss * (in_place * replaced).sum() * tally.count, ids.size(0));
      at("pass", step.number());
    }
    losses.push_back(step.update().loss);
    at("after update", step.number());
    if (step.number() == 2) run.checkpoint();
    if (step.number() == 3 && job.value("drifts", false)) model->parameters()[0].data().add_(group.rank());
  }
}

const MainProgram program("rescued job", [](int argc, char** argv, const Json& job) {
  std::optional<FailingLocks> no_locks;
  if (job.value("no locks", false)) no_locks.emplace(ENOLCK);
  const LaunchOptions options{.nproc = job.value("ranks", 3),
                              .device = device_choice(),
                              .timeout = std::chrono::seconds(job.value("timeout", 100)),
                              .restarts = job.value("restarts", 0),
                              .silence_timeout = std::chrono::seconds(job.value("silence", 30))};
  return launch(argc, argv, options, [&](Group& group) { train(group, job); });
});

struct Job {
  TempDir folder;

  Outcome run(Json job) const {
    job["folder"] = folder.path();
    return support::run(program.command(job), {.time_limit = 60s});
  }

  std::vector<std::int64_t> saved() const { return saved_steps(folder / "out"); }

  /// The newest checkpoint.
  Json state() const {
    const auto path = newest_checkpoint(folder / "out")->path;
    const auto manifest = Json::parse(read_file(path / "manifest.json"));
    return {manifest["step"], manifest["objects"], manifest["tensors"]};
  }

  Json reports() const {
    std::vector<std::int64_t> events;
    for (const auto& path : lockstep::detail::EventLog::files_in(folder / "events")) {
      std::ifstream bytes(path);
      for (std::int64_t offset = 0; const auto event = lockstep::detail::read_event(bytes, offset);) {
        if (event->is_summary) events.push_back(event->step);
      }
    }
    return {read_file(folder / "log"), read_file(folder / "fingerprints"), events};
  }

  void check_against_unbroken(Json job = Json::object()) const {
    const Job unbroken;
    job.update({{"ranks", 1}, {"stop", state()[0]}});
    REQUIRE(unbroken.run(job).status == 0);
    CHECK(state() == unbroken.state());
    if (state()[0] == 8) CHECK(Json::diff(reports(), unbroken.reports()).empty());
  }
};

void check_rescue(const Json& trouble, const std::string& cause) {
  const Job job;
  const auto outcome = job.run(trouble);
  CAPTURE(trouble, outcome.output);
  CHECK(outcome.status != 0);
  CHECK_THAT(outcome.output, Says({"step 5 is saved", cause}));
  CHECK(job.saved() == std::vector<std::int64_t>{2, 5});
  job.check_against_unbroken();
}

TEST_CASE("a survivor saves the last whole step as an ordinary checkpoint would, and evicts none",
          "[run][device]") {
  check_rescue({{"trouble", "throw"}, {"culprit", 0}, {"ranks", 1}}, "the disk is on fire");
  check_rescue({{"trouble", "throw"}, {"culprit", 1}, {"ranks", 2}}, "rank 1 failed");
  check_rescue({{"trouble", "kill"}, {"culprit", 0}}, "rank 0 was killed");
}

TEST_CASE("a rescue also follows a stall, a silence, and the death or slowness of the first rescuer",
          "[run][extra]") {
  const auto [trouble, cause] = GENERATE(table<Json, std::string>(
      {{{{"trouble", "stall"}, {"culprit", 0}, {"timeout", 2}}, "timed out after 2 s"},
       {{{"trouble", "freeze"}, {"culprit", 0}, {"silence", 2}}, "rank 0 has been silent for 2 s"},
       {{{"trouble", "kill"}, {"culprit", 2}, {"in rescue", "kill"}}, "rank 2 was killed"},
       {{{"trouble", "kill"}, {"culprit", 1}, {"in rescue", "linger"}, {"ranks", 2}}, "rank 1 was killed"}}));
  check_rescue(trouble, cause);
}

TEST_CASE("a rank that is only busy is not taken for silent", "[run][extra]") {
  CHECK(Job().run({{"trouble", "linger"}, {"culprit", 1}, {"silence", 2}}).status == 0);
}

TEST_CASE("a step that the main rank did not live to report is in the logs once", "[run]") {
  const Job job;
  const auto outcome = job.run(
      {{"trouble", "kill"}, {"culprit", 0}, {"place", "after update"}, {"restarts", 1}, {"ranks", 2}});
  INFO(outcome.output);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.output, Says({"restart 1 of 1", "resumed after step 6"}));
  job.check_against_unbroken();
}

TEST_CASE("a rescue that would not be exact is not made, and the run goes back to its checkpoint",
          "[run][extra]") {
  const auto [difference, reason] = GENERATE(table<Json, std::string>(
      {{{{"shard", true}}, "a shard of the optimizer"},
       {{{"parts", true}}, "the run has parts"},
       {{{"others", "elsewhere"}, {"ranks", 2}}, "is not this job's directory"},
       {{{"decays", true}}, "the program has changed model.0.weight"},
       {{{"place", "after update"}, {"ranks", 1}}, "step 6 had begun to change the weights"}}));
  const Job job;
  Json trouble{{"trouble", difference.contains("place") ? "throw" : "kill"}, {"culprit", 0}, {"restarts", 1}};
  trouble.update(difference);
  const auto outcome = job.run(trouble);
  INFO(outcome.output);
  CHECK(outcome.status == 0);
  CHECK_THAT(outcome.output, Says({"the run will go back to step 2", reason, "resumed after step 2"}));
  CHECK(outcome.output.find("will go back") == outcome.output.rfind("will go back"));
  job.check_against_unbroken(difference);
}

TEST_CASE("where the file system has no locks, only the main rank makes a rescue", "[run][extra]") {
  check_rescue({{"trouble", "kill"}, {"culprit", 1}, {"no locks", true}}, "rank 1");
  const Job job;
  const auto outcome = job.run({{"trouble", "kill"}, {"culprit", 0}, {"no locks", true}});
  CHECK_THAT(outcome.output, Says({"has no locks"}));
  CHECK(job.saved() == std::vector<std::int64_t>{2});
}

TEST_CASE("no rank saves for the others once they are known to differ", "[run]") {
  const auto [trouble, reason] = GENERATE(table<Json, std::string>(
      {{{{"drifts", true}, {"ranks", 2}}, "weights or optimizers differed"},
       {{{"tally by rank", true}, {"trouble", "throw"}, {"culprit", 1}, {"ranks", 2}},
        "differs between the ranks"}}));
  const Job job;
  CHECK_THAT(job.run(trouble).output, Says({"go back to step 2", reason}));
  CHECK(job.saved() == std::vector<std::int64_t>{2});
}

TEST_CASE("a job is not started again after a refusal, or once it has failed twice at one step", "[run]") {
  const auto restarts_after = [](const std::string& trouble) {
    const auto outcome =
        Job().run({{"trouble", trouble}, {"culprit", 0}, {"ranks", 1}, {"restarts", 5}, {"once", false}});
    CHECK(outcome.status == (trouble == "kill" ? 128 + SIGKILL : 1));
    return outcome.output;
  };
  CHECK(restarts_after("refuse").find("restart") == std::string::npos);
  const auto output = restarts_after("kill");
  CHECK_THAT(output, Says({"killed by SIGKILL", "restart 1 of 5", "twice in a row at step 6"}));
  CHECK(output.find("restart 2") == std::string::npos);
}

TEST_CASE("a rescue leaves the program's objects as they are, and does not copy a large one", "[run]") {
  const TempDir folder;
  const bool changes_large = GENERATE(false, true);
  std::int64_t begun = 0;
  auto large = torch::zeros({5 << 20});
  Run run(Group::single(), quiet({.micro_batch = 1, .checkpoints = {.directory = folder.path()}}));
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  run.attach("model", model, optimizer);
  run.add("begun", begun);
  run.add("large", large);
  const auto told = told_by([&] {
    ignoring_failure([&] {
      for (auto& step : run.steps()) {
        if (changes_large) large.data_ptr<float>()[1000] += 1;
        if (++begun == 3) throw InjectedFailure();
        for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * 1, 1);
        step.update();
      }
    });
  });
  CHECK(begun == 3);
  CHECK_THAT(told, Says({changes_large ? "has changed large" : "step 2 is saved"}));
  CHECK(saved_steps(folder.path()).size() == (changes_large ? 0 : 1));
}

}  // namespace rescue_test
