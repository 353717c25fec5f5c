#include "support/toy.hpp"

namespace saved_state_test {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;

RunOptions saving_to(const fs::path& directory, std::optional<std::int64_t> stop = {}) {
  return quiet({.micro_batch = 1,
                .length = steps(10),
                .full_determinism = true,
                .checkpoints = {.directory = directory},
                .stop = {.after_steps = stop}});
}

/// Thaws its backbone and fixes its statistics once, at step 4. It is evaluated and saved after the loop.
const RankProgram thaws("thaws", [](Group& group, const Json& arguments) {
  Run run(group, saving_to(arguments["directory"], arguments["stop"].get<int>()));
  const torch::nn::Linear backbone(2, 2);
  torch::nn::BatchNorm1d norm(2);
  torch::nn::Sequential model(backbone, norm);
  model->to(group.device());
  backbone->weight.set_requires_grad(false);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);
  for (auto& step : run.steps()) {
    if (step.number() == 4) {
      backbone->weight.set_requires_grad(true);
      norm->eval();
    }
    for ([[maybe_unused]] auto& batch : step)
      step.backward_mean((model->forward(torch::randn({4, 2}, group.device())) - 1).square().mean(), 4);
    step.update();
  }
  model->eval();
  run.checkpoint();
  return Json(weights_digest(model));
});

TEST_CASE("what was thawed, or put in another mode, stays so after a resume", "[run][device]") {
  const TempDir folder;
  for (const int stop : {2, 6}) thaws.run(1, {{"directory", folder / "broken"}, {"stop", stop}});
  CHECK(agreed(thaws.run(2, {{"directory", folder / "broken"}, {"stop", 10}})) ==
        agreed(thaws.run(1, {{"directory", folder / "whole"}, {"stop", 10}})));
}

struct Counting : OneWeight {
  using OneWeight::OneWeight;
  int state() const { return calls; }
  void restore(int saved) { calls = saved; }
  int calls = 0;
};

TEST_CASE("a module's state() is saved with it, and one that is new must be named", "[run]") {
  const TempDir folder;
  std::vector<std::string> allowed;
  const auto train = [&](const ModelRef& model, int& calls, int stop) {
    auto options = saving_to(folder.path(), stop);
    options.checkpoints.allow_changes = allowed;
    Run run(Group::single(), options);
    torch::optim::SGD optimizer(model->parameters(), 1.0);
    run.attach("model", model, optimizer);
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step) step.backward_sum(model->parameters()[0] * 1, 1);
      step.update();
      ++calls;
    }
  };
  Counting first(torch::kCPU), second(torch::kCPU);
  const auto third = std::make_shared<Counting>(torch::kCPU);
  train(static_cast<OneWeight&>(first), first.calls, 2);
  CHECK_THROWS_MATCHES(train(second, second.calls, 5), OptionError,
                       Says({"state() of model is absent in the checkpoint"}));
  allowed = {"model"};
  train(second, second.calls, 5);
  train(third, third->calls, 6);
  CHECK(third->calls == 4);
  CHECK(third->weight.item<double>() == 1 - 6);
}

TEST_CASE("a weight that is registered after the run took its model is refused", "[run]") {
  const TempDir folder;
  Toy toy(Group::single(), saving_to(folder.path()));
  (void)toy.run.steps();
  toy.model.register_parameter("late", torch::ones({}));
  CHECK_THROWS_MATCHES(toy.run.checkpoint(), UsageError, Says({"toy.late was registered"}));
  CHECK(!newest_checkpoint(folder.path()));
}

const RankProgram saves_and_breaks("saves_and_breaks", [](Group& group, const Json& arguments) {
  Toy toy(group, saving_to(arguments["directory"]));
  for (auto& step : toy.run.steps()) {
    toy.backward(step);
    if (step.number() < 3 || arguments["updates"]) step.update();
    if (step.number() < 3) continue;
    arguments["finishes"] ? toy.run.finish() : toy.run.checkpoint();
    break;
  }
  return Json(toy.run.progress().steps);
});

TEST_CASE("a checkpoint or a finish that is followed by break is saved", "[run][device]") {
  const auto [updates, finishes] = GENERATE(table<bool, bool>({{true, false}, {false, false}, {true, true}}));
  const TempDir folder;
  const Json arguments{{"directory", folder.path()}, {"updates", updates}, {"finishes", finishes}};
  saves_and_breaks.run(2, arguments);
  CHECK(newest_checkpoint(folder.path())->step == (updates ? 3 : 2));
  if (finishes) CHECK(agreed(saves_and_breaks.run(1, arguments)) == 3);
}

TEST_CASE("a second request for a checkpoint keeps the score of the first", "[run]") {
  const TempDir folder;
  auto options = saving_to(folder.path());
  options.checkpoints.keep = 1;
  options.checkpoints.keep_best = Better::lower;
  Toy toy(Group::single(), options);
  for (auto& step : toy.run.steps()) {
    toy.train(step);
    toy.run.checkpoint(std::abs(step.number() - 3));
    toy.run.checkpoint();
  }
  CHECK(best_checkpoint(folder.path(), Better::lower)->step == 3);
}

TEST_CASE("a run outlives a full log and the loss of its directory", "[run]") {
  const TempDir folder;
  const bool full = GENERATE(true, false);
  auto options = saving_to(folder / "out/saved");
  options.report.log = full ? "/dev/full" : folder / "out/log";
  const auto told = told_by([&] {
    Toy toy(Group::single(), options);
    for (auto& step : toy.run.steps()) {
      toy.train(step);
      if (step.number() == 5 && !full) fs::remove_all(folder / "out");
    }
  });
  CHECK(newest_checkpoint(folder / "out/saved")->step == 10);
  CHECK_THAT(told,
             full ? Says({"/dev/full", "training goes on"}) : Says({"saved was deleted", "log was deleted"}));
  if (!full) CHECK(std::ranges::count(read_file(options.report.log), '\n') == 10);
}

const MainProgram disturbed("disturbed", [](int, char**, const Json& arguments) {
  std::array<int, 2> ends{};
  if (::pipe(ends.data()) != 0 || ::dup2(ends[1], STDOUT_FILENO) < 0 || ::close(ends[0]) != 0) return 1;
  if (arguments["nohup"]) std::signal(SIGHUP, SIG_IGN);
  Toy toy(Group::single(), saving_to(arguments["directory"]));
  for (auto& step : toy.run.steps()) {
    toy.run.print("to nobody");
    if (step.number() == 4) std::raise(SIGHUP);
    toy.train(step);
  }
  return 0;
});

TEST_CASE("a run outlives a closed output, and saves when its terminal hangs up", "[run]") {
  const TempDir folder;
  const bool nohup = GENERATE(false, true);
  run_ok(disturbed.command({{"directory", folder.path()}, {"nohup", nohup}}));
  CHECK(newest_checkpoint(folder.path())->step == (nohup ? 10 : 4));
}

TEST_CASE("a run whose length cannot be reached saves, and ends with the cause", "[run]") {
  const TempDir folder;
  const auto [length, skips] =
      GENERATE(table<Amount, bool>({{updates(5), false}, {updates(5), true}, {tokens(5), false}}));
  Toy toy(Group::single(), {.micro_batch = 1,
                            .length = length,
                            .checkpoints = {.directory = folder.path()},
                            .max_idle_steps = 20});
  const auto loop = [&, skipping = skips] {
    for (auto& step : toy.run.steps()) {
      for ([[maybe_unused]] auto& batch : step) step.backward_sum(toy.model.weight * 1, skipping ? 1 : 0);
      if (skipping) step.skip_update();
      step.update();
    }
  };
  CHECK_THROWS_MATCHES(loop(), UsageError, Says({"20 steps in a row", skips ? "skip_update" : "any weight"}));
  CHECK(newest_checkpoint(folder.path())->step == 20);
}

}  // namespace saved_state_test
