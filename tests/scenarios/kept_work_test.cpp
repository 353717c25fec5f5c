// With a directory, work is not lost, and a pause never looks like the end.
#include <sys/resource.h>

#include "support/line.hpp"

namespace kept_work_test {
using namespace lockstep;
using namespace support;
using namespace std::chrono_literals;
namespace fs = std::filesystem;
using Steps = std::vector<std::int64_t>;

/// Only the last rank's clock says that a save is due. The job is killed in step 6.
const RankProgram killed("killed after a slow step", [](Group& group, const Json& arguments) {
  LineProgram line(arguments["directory"].get<std::string>());
  line.options.checkpoints.every = group.rank() + 1 == group.size() ? 1s : 1000s;
  line.after_update = [&](Run&, OneWeight&, std::int64_t step) {
    if (step == 3) std::this_thread::sleep_for(1s);
    if (step == 6) std::raise(SIGKILL);
    return false;
  };
  return Json(line.train({}, group));
});

TEST_CASE("a run saves by the clock, on all ranks at once", "[run][device]") {
  const TempDir folder;
  CHECK(run(killed.command(2, {{"directory", folder / "out"}}, folder.path())).status == 128 + SIGKILL);
  CHECK(std::ranges::count(saved_steps(folder / "out"), 4) == 1);
  CHECK(LineProgram(folder / "out").train() == near(0));
}

TEST_CASE("a loop of one's own can ask whether a save is due", "[checkpoint]") {
  const TempDir folder;
  const auto is_due = [&](const SaveInterval& every, std::int64_t step) {
    return Checkpointer(Group::single(), {.directory = folder.path(), .every = every}).is_due(step);
  };
  CHECK(is_due(steps(5), 10));
  CHECK(!is_due(steps(5), 11));
  CHECK(is_due(1ns, 11));
  CHECK(!is_due({}, 10));
  CHECK_THROWS_MATCHES(is_due(epochs(1), 10), OptionError, Says({"epochs(1)", "steps, or a time"}));
  CHECK_THROWS_MATCHES(is_due(0s, 10), OptionError, Says({"positive"}));
  CHECK(SaveInterval(5min).time == 300s);
}

TEST_CASE("break saves the steps that are done", "[run]") {
  const TempDir folder;
  LineProgram line(folder.path());
  line.options.length = steps(100);
  line.after_update = [](Run&, OneWeight&, std::int64_t step) { return step == 50; };
  line.train();
  CHECK(saved_steps(folder.path()) == Steps{50});
  CHECK(line.train() == Catch::Approx(-9).margin(1e-4));
}

TEST_CASE("the best checkpoint stays, whichever way its score improves", "[run]") {
  const TempDir folder;
  const std::vector scores{0.9, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8};
  LineProgram line(folder.path());
  line.after_update = [&](Run& run, OneWeight&, std::int64_t step) {
    run.checkpoint(scores[step - 1]);
    return false;
  };
  line.train(8);
  CHECK(best_checkpoint(folder.path(), Better::lower)->score == 0.2);
  CHECK(saved_steps(folder.path()) == Steps{1, 2, 6, 7, 8});
}

TEST_CASE("a run whose numbers stop being finite leaves a checkpoint that can go on", "[run]") {
  const TempDir folder;
  const double spoiled = GENERATE(NAN, 1e30);
  const auto train = [&](std::int64_t spoiled_at, const fs::path& directory, const fs::path& from = {}) {
    Run run(Group::single(), quiet({.micro_batch = 1,
                                    .length = steps(40),
                                    .checkpoints = {.directory = directory,
                                                    .every = directory.empty() ? SaveInterval() : steps(3),
                                                    .resume_from = from}}));
    OneWeight model(torch::kCPU);
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    run.attach("model", model, optimizer);
    for (auto& step : run.steps()) {
      if (step.number() == spoiled_at) model.weight.detach().fill_(spoiled);
      for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight.square(), 1);
      step.update();
    }
    return model.weight.item<double>();
  };
  told_by([&] { CHECK_THROWS_AS(train(20, folder.path()), NumericError); });
  if (std::isnan(spoiled)) {
    CHECK(saved_steps(folder.path()) == Steps{12, 15, 18});
    CHECK(train(0, folder.path()) == train(0, {}));
  } else {
    CHECK(saved_steps(folder.path()) == Steps{12, 15, 18, 21, 24, 27});
    CHECK(train(0, {}, folder / "step-0000000018") == train(0, {}));
  }
}

TEST_CASE("weights that are not finite evict no sound checkpoint from a loop of one's own", "[checkpoint]") {
  const TempDir folder;
  OneWeight model(torch::kCPU);
  Checkpointer checkpoints(Group::single(), {.directory = folder.path(), .keep = 1});
  checkpoints.add("model", model);
  for (std::int64_t step = 1; step <= 5; ++step) {
    if (step == 3) model.weight.detach().fill_(INFINITY);
    checkpoints.save(step);
  }
  CHECK(saved_steps(folder.path()) == Steps{2, 5});
}

/// Trains one model for 20 steps, and then for 5 in a second run.
double train_twice(const Group& group, const fs::path& folder, std::int64_t signal_at, int signal) {
  OneWeight model(group.device());
  for (const int length : {20, 5}) {
    Run run(group, quiet({.micro_batch = 1,
                          .length = steps(length),
                          .checkpoints = {.directory = folder / std::to_string(length)}}));
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    run.attach("model", model, optimizer);
    for (auto& step : run.steps()) {
      if (length == 20 && step.number() == signal_at && group.is_main()) std::raise(signal);
      for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * 1, 1);
      step.update();
    }
  }
  return model.weight.item<double>();
}

const RankProgram two_runs("two runs", [](Group& group, const Json& arguments) {
  try {
    return Json(train_twice(group, arguments["folder"].get<std::string>(), arguments["signal_at"], SIGTERM));
  } catch (const std::exception& error) {
    return Json(error.what());
  }
});

TEST_CASE("under launch, a signal leaves the program with status 75, and nothing after the loop runs",
          "[run][device]") {
  const TempDir folder;
  const auto [ranks, signal_at] = GENERATE(std::pair{2, 3}, std::pair{1, 20});
  CHECK(run(two_runs.command(ranks, {{"folder", folder.path()}, {"signal_at", signal_at}}, folder.path()))
            .status == interrupted_status);
  CHECK(!fs::exists(folder / "0.json"));
  CHECK(saved_steps(folder / "20") == Steps{signal_at});
  CHECK(saved_steps(folder / "5").empty());
  CHECK(two_runs.run(1, {{"folder", folder.path()}, {"signal_at", 0}})[0].get<double>() == near(-1.5));
  STATIC_CHECK(!std::derived_from<Interrupted, std::exception>);
}

TEST_CASE("where the program owns its exit, no later run on the group trains after a signal", "[run]") {
  const TempDir folder;
  CHECK(train_twice(Group::single(), folder.path(), 3, SIGUSR1) == near(0.7));
  CHECK(train_twice(Group::single(), folder.path(), 0, 0) == near(-1.5));
}

TEST_CASE("steps that are passed over without end still let a run stop and save", "[run]") {
  const TempDir folder;
  LineProgram line(folder.path());
  line.options.length = updates(10);
  line.options.pass_over = {{1, std::numeric_limits<std::int64_t>::max()}};
  line.options.stop.time_limit = 50ms;
  CHECK(line.train() == 1);
  CHECK(saved_steps(folder.path()).size() == 1);
}

/// Its last save fails in a destructor. It has no launch, and returns 0.
const MainProgram loses_save("loses a save", [](int, char**, const Json& arguments) {
  const fs::path directory = arguments["directory"].get<std::string>();
  const auto fill_disk = [] {
    std::signal(SIGXFSZ, SIG_IGN);
    const rlimit limit{4096, 4096};
    ::setrlimit(RLIMIT_FSIZE, &limit);
  };
  auto large = torch::zeros(10'000);
  if (arguments["by_break"]) {
    LineProgram line(directory);
    line.before_loop = [&](Run& run, OneWeight&) { run.add("large", large); };
    line.after_update = [&](Run&, OneWeight&, std::int64_t) { return fill_disk(), true; };
    line.train();
  } else {
    Checkpointer checkpoints(Group::single(), {.directory = directory, .background = true});
    checkpoints.add("large", large);
    fill_disk();
    checkpoints.save(1);
  }
  return 0;
});

TEST_CASE("a save that fails after break, or in a destructor, gives a failing status", "[run]") {
  const TempDir folder;
  const auto outcome =
      run(loses_save.command({{"directory", folder.path()}, {"by_break", GENERATE(true, false)}}));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output, Says({"lockstep: error: ", "File too large"}));
}

/// A tensor that takes no memory, and that share of the disk's free space in a checkpoint.
at::Tensor share_of_disk(const fs::path& folder, double share) {
  return torch::zeros({1}).expand(
      {static_cast<std::int64_t>(share * static_cast<double>(fs::space(folder).available) / 4)});
}

TEST_CASE("the room for a checkpoint counts the moments that Adam will have", "[checkpoint]") {
  const TempDir folder;
  torch::nn::Module model;
  model.register_parameter("weight", share_of_disk(folder.path(), 0.5));
  torch::optim::Adam optimizer(model.parameters());
  Checkpointer checkpoints(Group::single(), {.directory = folder.path()});
  checkpoints.add("model", model);
  checkpoints.add("optimizer", model, optimizer);
  CHECK_THROWS_MATCHES(checkpoints.resume(), FileError, Says({"bytes free"}));
}

const RankProgram outgrows("outgrows the disk", [](Group& group, const Json& arguments) {
  const fs::path directory = arguments["directory"].get<std::string>();
  LineProgram line(directory);
  std::optional<Parts<std::optional<at::Tensor>>> parts;
  line.before_loop = [&](Run& run, OneWeight&) {
    parts = run.add_parts("parts", 2, [](std::int64_t) { return std::optional<at::Tensor>(); });
  };
  std::int64_t last = 0;
  line.after_update = [&](Run&, OneWeight&, std::int64_t step) {
    for (auto& part : *parts) part = share_of_disk(directory, 0.7);
    last = step;
    return false;
  };
  return Json{error_of<FileError>([&] { line.train({}, group); }), last};
});

TEST_CASE("state that the first step makes, on any rank, is known at once not to fit the disk", "[run]") {
  const TempDir folder;
  for (const auto& rank : outgrows.run(2, {{"directory", folder.path()}})) {
    CHECK_THAT(rank[0].get<std::string>(), Says({"bytes free"}));
    CHECK(rank[1] == 1);
  }
}

TEST_CASE("a file of fingerprints that cannot be read is an error, and no agreement", "[report]") {
  const TempDir folder;
  LineProgram line({});
  line.options.fingerprints = folder / "fingerprints";
  line.train(2);
  // Every read at the start of this file fails.
  CHECK_THROWS_MATCHES(diff_runs(folder / "fingerprints", "/proc/self/mem"), FileError,
                       Says({"could not be read"}));
}

}  // namespace kept_work_test
