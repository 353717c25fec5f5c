// A resume continues the same run, or is refused.
#include <c10/util/ScopeExit.h>

#include "support/line.hpp"

namespace same_run_test {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;
using Names = std::vector<std::string>;

TEST_CASE("a new rate is refused until it is named, and then takes effect", "[run]") {
  const TempDir folder;
  LineProgram line(folder.path());
  line.train(5);
  const auto manifest = read_file(newest_checkpoint(folder.path())->path / "manifest.json");
  line.lr = 0.001;
  CHECK_THROWS_MATCHES(
      line.train(), OptionError,
      Says({"lr is 0.1 in the checkpoint and 0.001 here", "--allow-change lr", "allow_changes = {\"lr\"}"}));
  line.options.checkpoints.allow_changes = {"learning_rate"};
  CHECK_THROWS_MATCHES(line.train(), OptionError,
                       Says({"'learning_rate', which names nothing", "nearest name is 'lr'"}));
  CHECK(read_file(newest_checkpoint(folder.path())->path / "manifest.json") == manifest);

  line.options.checkpoints.allow_changes = {"lr"};
  CHECK_THAT(told_by([&] { line.train(7); }), Says({"takes effect"}) && !Says({"warning"}));
  line.options.checkpoints.allow_changes = {};
  CHECK(line.train() == near(0.495));
}

TEST_CASE("a restart that forgets steps that were passed over does not lock out the right command", "[run]") {
  const TempDir folder;
  LineProgram line(folder.path());
  line.options.pass_over = {{2, 2}};
  line.train(5);
  CHECK_THROWS_MATCHES(LineProgram(folder.path()).train(7), OptionError, Says({"pass_over is 2-2"}));
  CHECK(line.train() == near(0.1));
}

TEST_CASE("a restart that forgets its options hears of all at once, and of the flags that let them through",
          "[run]") {
  const TempDir folder;
  LineProgram line(folder.path());
  line.schedule = linear();
  line.update.max_grad_norm = 2;
  line.options.seed = 3;
  line.options.full_determinism = true;
  line.options.pass_over = {{8, 8}};
  int count = 0;
  line.before_loop = [&](Run& run, OneWeight&) { run.add("count", count); };
  line.train(5);

  LineProgram forgetful(folder.path());
  forgetful.options.length = steps(6);
  const auto message = error_of<OptionError>([&] { forgetful.train(); });
  CHECK_THAT(message, Says({"schedule is linear() in the checkpoint and constant() here",
                            "max_grad_norm of model is 2 in the checkpoint and none here", "seed is 3",
                            "length is steps(10) in the checkpoint and steps(6) here", "pass_over is 8-8",
                            "full_determinism is true", "count is present"}));
  CHECK(saved_steps(folder.path()) == std::vector<std::int64_t>{5});

  std::istringstream words(message.substr(message.rfind('\n')));
  for (std::string word; words >> word;) {
    if (word == "--allow-change" && words >> word)
      forgetful.options.checkpoints.allow_changes.push_back(word);
  }
  CHECK(forgetful.train() == near(1 - 0.4 - 0.1));
  // The same command again, as a requeued job has it, though nothing is called "count" any more.
  CHECK(forgetful.train() == near(0.5));
}

TEST_CASE("a length is free only if it is known to be greater", "[run]") {
  const auto [length, is_free] = GENERATE(table<std::optional<Amount>, bool>({{steps(11), true},
                                                                              {samples(10), true},
                                                                              {std::nullopt, true},
                                                                              {steps(9), false},
                                                                              {samples(9), false},
                                                                              {tokens(99), false}}));
  const TempDir folder;
  LineProgram line(folder.path());
  line.train(5);
  line.options.length = length;
  CHECK((error_of<OptionError>([&] { line.train(6); }) == "no error") == is_free);
}

TEST_CASE("a name that names nothing is refused at the first start", "[run]") {
  const TempDir folder;
  LineProgram line(folder.path());
  line.options.checkpoints.allow_changes = {"momentum", "model/optimizer", "batch_size"};
  CHECK_THROWS_MATCHES(line.train(), OptionError,
                       Says({"'batch_size'", "is 'batch'"}) && !Says({"momentum", "optimizer"}));
}

void start_on(auto&& dataset, const fs::path& directory, const Names& allowed = {}, int threads = 1) {
  const auto before = at::get_num_threads();
  const auto afterwards = c10::make_scope_exit([&] { at::set_num_threads(before); });
  Run run(Group::single(), quiet({.micro_batch = 1,
                                  .threads = threads,
                                  .checkpoints = {.directory = directory, .allow_changes = allowed}}));
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  (void)run.steps(dataset);
  run.checkpoint();
}

TEST_CASE("data in memory are refused if any row has changed", "[run][data]") {
  const TempDir folder;
  const auto rows = torch::randn({1000, 8});
  const auto training = [&] { return hold_out(InMemory(rows), 100).first; };
  start_on(training(), folder.path());
  rows[950] += 1;
  CHECK_NOTHROW(start_on(training(), folder.path()));
  const int threads = GENERATE(1, 2);
  rows.slice(0, 101, GENERATE(102, 126)) += 1;
  CHECK_THROWS_MATCHES(start_on(training(), folder.path(), {}, threads), OptionError,
                       Says({"other values", "--allow-change data"}));
  CHECK_NOTHROW(start_on(training(), folder.path(), {"data"}));
}

TEST_CASE("data that other threads have rounded differently are the same data", "[run][data]") {
  const TempDir folder;
  const auto rows = torch::randn({1000, 8});
  start_on(InMemory(rows), folder.path());
  const InMemory rounded(rows.nextafter(rows + 1));
  CHECK_THROWS_AS(start_on(rounded, folder.path()), OptionError);
  CHECK_NOTHROW(start_on(rounded, folder.path(), {}, /*threads=*/2));
}

/// Adds noise from the default generator, and from an engine of its own if it has one.
struct Noisy {
  double shift = 0;
  std::mt19937* engine = nullptr;

  std::int64_t size() const { return 100; }
  at::Tensor get(std::int64_t index) const {
    return torch::randn({}) + shift * static_cast<double>(index) +
           (engine != nullptr ? static_cast<double>((*engine)() % 100) : 0);
  }
};

TEST_CASE("a dataset of one's own is refused if its samples are others, unless they always are",
          "[run][data]") {
  const TempDir folder;
  start_on(Noisy{1}, folder / "plain");
  CHECK_NOTHROW(start_on(Noisy{1}, folder / "plain"));
  CHECK_THROWS_MATCHES(start_on(Noisy{2}, folder / "plain"), OptionError, Says({"other values"}));
  std::mt19937 engine;
  for (int start = 0; start < 2; ++start) CHECK_NOTHROW(start_on(Noisy{1, &engine}, folder / "drawing"));
}

TEST_CASE("comparing a dataset draws nothing from the engine that the run saves", "[run][data]") {
  const TempDir folder;
  std::mt19937 engine;
  Run run(Group::single(), quiet({.micro_batch = 1, .checkpoints = {.directory = folder.path()}}));
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  run.add("engine", engine);
  (void)run.steps(Noisy{1, &engine});
  CHECK(engine == std::mt19937());
}

TEST_CASE("a loop with DataParallel is refused under another seed, max_ranks or module option",
          "[checkpoint]") {
  const TempDir folder;
  const auto start = [&](const DataParallelOptions& options, double dropout, const Names& allowed = {}) {
    torch::nn::Sequential model(torch::nn::Linear(2, 2), torch::nn::Dropout(dropout));
    const DataParallel parallel(Group::single(), model, options);
    Checkpointer checkpoints(Group::single(), {.directory = folder.path(), .allow_changes = allowed});
    checkpoints.add("model", model);
    checkpoints.save(checkpoints.resume().value_or(0) + 1);
  };
  told_by([&] {
    start({.seed = 1, .max_ranks = 4}, 0.5);
    CHECK_NOTHROW(start({.seed = 1, .max_ranks = 4}, 0.5));
    CHECK_THROWS_MATCHES(start({.seed = 2}, 0.25), OptionError,
                         Says({"seed of model is 1", "max_ranks of model is 4",
                               "module of model.1 is torch::nn::Dropout(p=0.5"}));
    CHECK_NOTHROW(start({.seed = 2}, 0.25, {"seed", "max_ranks", "module"}));
  });
}

TEST_CASE("a scheduler alone refuses another rate, schedule or a shorter run, and stays as it was",
          "[scheduler]") {
  OneWeight model(torch::kCPU);
  torch::optim::SGD first(model.parameters(), 1.0), second(model.parameters(), 2.0);
  ProcessAwareScheduler saved(first, linear(), {.extent = RunExtent{.updates = 10}});
  saved.step();
  ProcessAwareScheduler other(second, linear(), {.extent = RunExtent{.updates = 5}});
  CHECK_THROWS_MATCHES(other.restore(saved.state()), OptionError,
                       Says({"lr is 1", "length is 10", "{\"length\", \"lr\"}"}));
  CHECK(other.lr() == 2);
  other.restore(saved.state(), {"lr", "length"});
  CHECK(other.lr() == near(1.6));
}

TEST_CASE("a schedule that reads saved state goes on as it would have", "[run]") {
  const auto train = [](const fs::path& directory, std::int64_t stop) {
    Run run(
        Group::single(),
        quiet({.micro_batch = 1, .checkpoints = {.directory = directory}, .stop = {.after_steps = stop}}));
    OneWeight model(torch::kCPU);
    torch::optim::SGD optimizer(model.parameters(), 1.0);
    double factor = 1;
    run.attach("model", model, optimizer, [&](std::int64_t) { return factor; });
    run.add("factor", factor);
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * 1, 1);
      step.update();
      factor /= 2;
    }
    return model.weight.item<double>();
  };
  const TempDir folder;
  train(folder.path(), 2);
  CHECK(train(folder.path(), 5) == train({}, 5));
}

const RankProgram evaluates_first("evaluates before its loop", [](Group& group, const Json& arguments) {
  LineProgram line(arguments["directory"].get<std::string>());
  Json seen;
  line.before_loop = [&](Run& run, OneWeight& model) {
    auto rows = numbers(4);
    auto evaluation = run.evaluate(rows);
    for (auto& batch : evaluation) evaluation.add_mean("weight", model.weight, batch.size(0));
    seen = {evaluation.finish().metrics["weight"], model.weight.item<double>()};
  };
  seen.push_back(line.train(arguments["stop"].get<int>(), group));
  return seen;
});

TEST_CASE("an evaluation before the loop is of the checkpoint, and changes nothing", "[run][device]") {
  const TempDir folder;
  CHECK(evaluates_first.run(1, {{"directory", folder.path()}, {"stop", 5}})[0][0] == 1);
  const std::vector<double> seen =
      agreed(evaluates_first.run(2, {{"directory", folder.path()}, {"stop", 10}}));
  CHECK(seen[0] == near(0.5));
  CHECK(seen[1] == 1);
  CHECK(seen[2] == near(0));
}

TEST_CASE("each log holds one run, though a branch or a new run is given the same", "[run]") {
  const TempDir folder;
  const auto reporting = [&](const char* directory, const char* place) {
    LineProgram line(folder / directory);
    line.options.report = {.log = folder / place / "log", .tensorboard = folder / place / "events"};
    line.options.fingerprints = folder / place / "fingerprints";
    return line;
  };
  reporting("unbroken", "alone").train();
  auto parent = reporting("parent", "shared"), other = reporting("other", "shared");
  parent.train(3);
  if (GENERATE(true, false)) other.options.checkpoints.resume_from = folder / "parent";
  other.lr = 0.01;
  other.options.checkpoints.allow_changes = {"lr"};
  parent.train(5);
  fs::path parents_events = fs::directory_iterator(folder / "shared/events")->path();
  const int stop = GENERATE(7, 10);
  told_by([&] { other.train(stop); });
  const auto others_log = read_file(folder / "shared/log");

  told_by([&] { parent.train(); });
  CHECK(read_file(folder / "shared/log") == read_file(folder / "alone/log"));
  CHECK(read_file(folder / "shared/fingerprints") == read_file(folder / "alone/fingerprints"));
  CHECK(read_file(folder / "shared/log.1") == others_log);
  CHECK(fs::exists(parents_events));
  CHECK(!fs::is_empty(folder / "shared/events/earlier-2"));
}

}  // namespace same_run_test
