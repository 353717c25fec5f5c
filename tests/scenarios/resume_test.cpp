#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>

#include <sys/resource.h>

#include "support/training.hpp"

namespace resume_test {
using namespace lockstep;
using namespace support;

/// Notes which samples are read. With its digest, none is read to compare the data.
struct Watched {
  std::int64_t length;
  std::vector<std::int64_t> reads{};

  std::int64_t size() const { return length; }
  std::string digest() const { return "each sample is its index"; }
  double get(std::int64_t index) { return static_cast<double>(reads.emplace_back(index)); }
};

RunOptions saving_to(const std::filesystem::path& directory, RunOptions options) {
  options.checkpoints.directory = directory;
  options.loader.shuffle = false;
  return quiet(options);
}

/// Trains one weight to the end of the loop, calling `after_update` in each step.
template <class AfterUpdate = void (*)(Run&, std::int64_t)>
Progress train(
    const Group& group, const RunOptions& options, Watched& dataset,
    AfterUpdate after_update = [](Run&, std::int64_t) {}) {
  Run run(group, options);
  OneWeight model(group.device());
  FusedAdamW optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer, cosine());
  for (auto& step : run.steps(dataset)) {
    for (auto& batch : step) step.backward_mean((model.weight * batch).mean(), batch.size(0));
    step.update();
    after_update(run, step.number());
  }
  return run.progress();
}

/// Rewrites a run's only checkpoint as though it had come to `step`, which would take too long to train.
void fast_forward(const std::filesystem::path& directory, const StepPlan& plan, std::int64_t step) {
  const auto saved = newest_checkpoint(directory)->path;
  auto manifest = lockstep::detail::read_manifest(saved);
  manifest.step = step;
  plan.after_steps(step).fields(
      [&](const char* name, std::int64_t value) { manifest.objects["run"]["progress"][name] = value; });
  write_file(saved / "manifest.json", lockstep::detail::encode_manifest(manifest, "test"));
  std::filesystem::rename(saved, directory / lockstep::detail::checkpoint_name(step));
}

TEST_CASE("a resume reads no consumed sample, and replays no step", "[run]") {
  // At a nanosecond a step, a replay of the last would take a month, and so pass the test's time limit.
  const auto step = GENERATE(as<std::int64_t>(), 10, 90'000, 3'000'000'000'000'007);
  const TempDir folder;
  auto options = saving_to(folder.path(), {.batch = 10, .micro_batch = 10, .length = steps(1)});
  Watched first{1'000'000}, resumed{1'000'000};
  train(Group::single(), options, first);
  fast_forward(folder.path(), StepPlan({.dataset_size = 1'000'000, .batch = 10}), step);
  options.length = steps(step + 1);
  CHECK(train(Group::single(), options, resumed).steps == step + 1);
  REQUIRE(resumed.reads.size() == 10);
  CHECK(resumed.reads.front() == step * 10 % 1'000'000);
}

const RankProgram read_until("read_until", [](Group& group, const Json& arguments) {
  Watched dataset{48};
  train(group,
        saving_to(arguments["directory"], {.batch = 12,
                                           .micro_batch = 1,
                                           .length = steps(4),
                                           .stop = {.after_steps = arguments["stop"].get<int>()}}),
        dataset);
  return Json(dataset.reads);
});

TEST_CASE("a run resumed on another number of ranks goes on at the same position", "[run][device]") {
  const TempDir folder;
  read_until.run(4, {{"directory", folder / "2"}, {"stop", 2}});
  std::filesystem::copy(folder / "2", folder / "6", std::filesystem::copy_options::recursive);
  for (const int ranks : {2, 6}) {
    std::vector<double> reads;
    for (const auto& rank :
         read_until.run(ranks, {{"directory", folder / std::to_string(ranks)}, {"stop", 3}})) {
      reads.insert(reads.end(), rank.begin(), rank.end());
    }
    CHECK(reads == values_of(torch::arange(24, 36)));
  }
}

TEST_CASE("a resume with another seed, dataset or batch is refused unless that is allowed", "[run]") {
  const TempDir folder;
  const auto group = Group::single();
  auto options = saving_to(folder.path(), {.seed = 71, .batch = 4, .micro_batch = 2, .length = steps(2)});
  Watched dataset{40}, larger{41};
  train(group, options, dataset);

  CHECK_THROWS_MATCHES(train(group, options, larger), Error, Says({"dataset size", "40", "41"}));
  options.seed = 72;
  CHECK_THROWS_MATCHES(train(group, options, dataset), Error, Says({"seed", "71", "72"}));
  options.seed = 71;
  options.batch = 6;
  options.length = steps(3);
  CHECK_THROWS_MATCHES(train(group, options, dataset), Error, Says({"batch", "4", "6", "allow_changes"}));
  options.checkpoints.allow_changes = {"batch"};
  dataset.reads.clear();
  CHECK(train(group, options, dataset).samples == 4 + 4 + 6);
  CHECK(dataset.reads == std::vector<std::int64_t>{8, 9, 10, 11, 12, 13});
}

TEST_CASE("a run that was finished early stays so, until it is given another length", "[run]") {
  const TempDir folder;
  auto options = saving_to(folder.path(), {.micro_batch = 1, .length = steps(9)});
  Watched dataset{40};
  const auto finish_at_3 = [](Run& run, std::int64_t step) {
    if (step == 3) run.finish();
  };
  CHECK(train(Group::single(), options, dataset, finish_at_3).steps == 3);
  CHECK(train(Group::single(), options, dataset).steps == 3);
  options.length = steps(10);
  CHECK(train(Group::single(), options, dataset).steps == 10);
}

TEST_CASE("a save holds what was done after the update, also in the step that breaks", "[run]") {
  const TempDir folder;
  const auto leave_at = [&](std::int64_t last) {
    Run run(Group::single(),
            saving_to(folder.path(), {.micro_batch = 1, .checkpoints = {.every = steps(2)}}));
    OneWeight model(torch::kCPU);
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    std::vector<std::int64_t> done;
    run.attach("model", model, optimizer);
    run.add("done", done);
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step) step.backward_sum(model.weight * 1, 1);
      step.update();
      done.push_back(step.number() * last);
      if (step.number() == last) break;
    }
    CHECK(run.progress().steps == last);
    return done;
  };
  CHECK(leave_at(3) == std::vector<std::int64_t>{3, 6, 9});
  CHECK(leave_at(5) == std::vector<std::int64_t>{3, 6, 9, 20, 25});
}

/// Uses all that a stored run depends on: the order, the keys of the generators, and every saved state.
std::vector<double> train_for_the_record(const std::filesystem::path& directory, std::int64_t last_step) {
  Run run(Group::single(), quiet({.seed = 0x1234'5678'9abc'def0,
                                  .batch = BatchSchedule::parse("0:4 12:10"),
                                  .micro_batch = 4,
                                  .length = steps(20),
                                  .precision = Precision::fp16,
                                  .checkpoints = {.directory = directory},
                                  .stop = {.after_steps = last_step}}));
  OneWeight model(torch::kCPU);
  FusedAdamW optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer, cosine({.warmup = samples(8)}),
             {.loss_scaler = {.growth_interval = 3}});
  std::vector<double> losses;
  run.add("losses", losses);
  for (auto& step : run.steps(numbers(75))) {
    for (auto& batch : step) {
      step.backward_mean((model.weight * torch::rand({batch.size(0)}) - batch / 75).square().mean(),
                         batch.size(0));
    }
    losses.push_back(step.update().loss);
  }
  return losses;
}

TEST_CASE("a run that was stored in format 1 goes on as an unbroken one does", "[run]") {
  const TempDir folder;
  std::filesystem::copy(source_path("tests/run/format1"), folder.path(),
                        std::filesystem::copy_options::recursive);
  REQUIRE(newest_checkpoint(folder.path())->step == 11);
  const auto resumed = train_for_the_record(folder.path(), 20);
  const auto unbroken = train_for_the_record({}, 20);
  REQUIRE(resumed.size() == 20);
  for (std::size_t step = 0; step < 20; ++step)
    CHECK(resumed[step] == Catch::Approx(unbroken[step]).epsilon(1e-4));
}

const RankProgram half_precision("half_precision", [](Group& group, const Json& arguments) {
  Run run(group, saving_to(arguments["directory"], {.batch = 2,
                                                    .micro_batch = 1,
                                                    .length = steps(100),
                                                    .precision = Precision::fp16,
                                                    .stop = {.after_steps = arguments["stop"].get<int>()}}));
  torch::nn::Linear model(512, 512);
  model->to(group.device());
  FusedAdamW optimizer(model->parameters(), 1e-3);
  const auto trainee =
      run.attach("model", model, optimizer, constant(), {.loss_scaler = {.initial_scale = 1024}});
  Json seen{{"skipped", Json::array()}};
  for (auto& step : run.steps()) {
    seen["scales"].push_back(trainee.loss_scale());
    for ([[maybe_unused]] auto& batch : step) {
      const double size = group.rank() == 1 && step.number() == 3 ? 1e4 : 1;
      step.backward_mean(model(torch::full({1, 512}, size, group.device())).to(torch::kFloat).square().mean(),
                         1);
    }
    if (!step.update().applied()) seen["skipped"].push_back(step.number());
    rusage usage{};
    ::getrusage(RUSAGE_SELF, &usage);
    seen["peak KiB"].push_back(usage.ru_maxrss);
  }
  return seen;
});

TEST_CASE("an overflow on one rank is skipped by all, and the lower scale survives a restart",
          "[run][device]") {
  const TempDir folder;
  for (const auto& rank : half_precision.run(2, {{"directory", folder.path()}, {"stop", 5}})) {
    CHECK(rank["skipped"] == Json::array({3}));
    CHECK(rank["scales"] == Json{1024, 1024, 1024, 512, 512});
  }
  for (const auto& rank : half_precision.run(2, {{"directory", folder.path()}, {"stop", 8}})) {
    CHECK(rank["scales"] == Json{512, 512, 512});
  }
}

TEST_CASE("memory does not grow with the steps of a run in fp16", "[run][device]") {
  for (const auto& rank : half_precision.run(2, {{"directory", ""}, {"stop", 100}})) {
    // A cast weight or a gradient kept for each step would add 35 MiB or more.
    CHECK(rank["peak KiB"][99].get<int>() - rank["peak KiB"][29].get<int>() < 16 * 1024);
  }
}

}  // namespace resume_test
