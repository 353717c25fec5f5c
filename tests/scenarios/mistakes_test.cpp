#include "support/toy.hpp"

namespace mistakes_test {
using namespace lockstep;
using namespace support;

const RankProgram disagree("disagree", [](Group& group, const Json&) {
  const int rank = group.rank();
  Json errors;
  const auto expect_refusal = [&](const std::function<void()>& attempt) {
    try {
      attempt();
    } catch (const GroupError& error) {
      errors.push_back(error.what());
    }
  };
  expect_refusal([&] { const Toy toy(group, {.seed = 70U + rank, .micro_batch = 1}); });
  expect_refusal([&] { (void)Toy(group, {.micro_batch = 1}).run.steps(numbers(50 + rank)); });
  expect_refusal([&] {
    Run run(group, {.micro_batch = 1});
    torch::nn::Linear model(3, 4 + rank);
    torch::optim::SGD optimizer(model->parameters(), 1.0);
    run.attach("head", model, optimizer);
  });
  return errors;
});

TEST_CASE("ranks that disagree at the start are refused, with the difference", "[run]") {
  const auto errors = agreed(disagree.run(2)).get<std::vector<std::string>>();
  REQUIRE(errors.size() == 3);
  CHECK_THAT(errors[0], Says({"seed", "70", "71"}));
  CHECK_THAT(errors[1], Says({"dataset size", "50", "51"}));
  CHECK_THAT(errors[2], Says({"head.weight", "[4, 3]", "[5, 3]"}));
}

const RankProgram strays("strays", [](Group& group, const Json& arguments) {
  Toy toy(group, {.batch = 3,
                  .micro_batch = 1,
                  .length = steps(9),
                  .checkpoints = {.directory = arguments["directory"]}});
  for (auto& step : toy.run.steps()) {
    toy.train(step);
    if (group.rank() != arguments["rank"] || step.number() != 3) continue;
    if (arguments["mistake"] == "break") break;
    arguments["mistake"] == "checkpoint" ? toy.run.checkpoint() : group.barrier();
  }
  return Json();
});

TEST_CASE("a call that only one rank of a run reaches ends the job with both places, before any timeout",
          "[run][device][extra]") {
  const auto [mistake, rank, waits] = GENERATE(table<std::string, int, std::string>(
      {{"checkpoint", 0, "rank 0 waits in a collective in checkpoint at step 3, while rank 1"},
       {"barrier", 2, "rank 2 waits in a collective in the program's own code at step 3, while rank 0"},
       {"break", 1, "rank 1 waits in a collective in checkpoint at step 3"}}));
  const TempDir folder;
  const auto outcome = run(strays.command(
      3, {{"directory", folder / "saved"}, {"mistake", mistake}, {"rank", rank}}, folder.path()));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output, Says({waits, "waits for it in update at step 4", "only some ranks"}));
}

/// Rank 0 waits in a barrier with its buckets in flight, and then in an update, each time for a slow rank 1.
const RankProgram dawdles("dawdles", [](Group& group, const Json&) {
  Toy toy(group, {.batch = 2, .micro_batch = 1, .length = steps(1)});
  const auto dawdle = [&] { std::this_thread::sleep_for(std::chrono::seconds(group.rank())); };
  for (auto& step : toy.run.steps()) {
    dawdle();
    toy.backward(step);
    group.barrier();
    dawdle();
    step.update();
  }
  return Json(toy.model.weight.item<double>());
});

TEST_CASE("a slow rank is not taken for a deadlock", "[run][extra]") { CHECK(agreed(dawdles.run(2)) == 0); }

const MainProgram careless("careless", [](int, char**, const Json& arguments) {
  if (arguments.value("seed_first", false)) set_seed(std::uint64_t{1} << 40);
  if (arguments.value("draw_first", false)) torch::randn({3});
  Toy toy(Group::single(), {.micro_batch = 1, .length = steps(3)});
  for (auto& step : toy.run.steps()) {
    for ([[maybe_unused]] auto& batch : step) {
      if (!arguments.value("no_backward", false)) step.backward_mean(toy.model.weight * 1, 1);
    }
    step.update();
  }
  return 0;
});

TEST_CASE("a run warns of draws that no seed decides, and fails if no step has a backward", "[run]") {
  CHECK_THAT(run(careless.command({{"draw_first", true}})).output,
             Says({"before any seed", "after the Run"}));
  CHECK(run(careless.command({{"seed_first", true}, {"draw_first", true}})).output.empty());
  const auto result = run(careless.command({{"no_backward", true}}));
  CHECK_THAT(result.output, Says({"toy: step 1 is skipped", "backward_mean", "nothing is learned"}));
  CHECK(result.status != 0);
}

struct Numbers {
  float at = 0;
  std::optional<float> next() { return at++; }
};

TEST_CASE("a stream that cannot restart is refused a second time, and a new one goes on", "[run]") {
  Toy toy(Group::single(), {.batch = 4, .micro_batch = 4});
  const auto first_of_next_step = [&](auto&& steps) {
    auto next = steps.begin();
    float first = -1;
    for (auto& batch : *next) first = batch[0].template item<float>();
    toy.train(*next);
    return first;
  };
  Numbers stream;
  CHECK(first_of_next_step(toy.run.steps(stream)) == 0);
  CHECK_THROWS_MATCHES(toy.run.steps(stream), UsageError, Says({"cannot restart", "reset()"}));
  CHECK(first_of_next_step(toy.run.steps(Numbers{})) == 4);
}

TEST_CASE("bad options of a run are refused by name, value and fix", "[run]") {
  const auto [options, name, fix] = GENERATE(table<RunOptions, std::string, std::string>({
      {{}, "micro_batch is 0", "1 or more"},
      {{.micro_batch = 1, .length = steps(-3)}, "length is steps(-3)", "1 or more"},
      {{.micro_batch = 1, .length = fraction(0.5)}, "length is fraction(0.5)", "epochs"},
      {{.micro_batch = 1, .threads = 0}, "threads is 0", "1 or more"},
      {{.micro_batch = 1, .checkpoints = {.every = steps(5)}},
       "checkpoints.every is steps(5)",
       "checkpoints.directory"},
      {{.micro_batch = 1, .reduction = {.bucket_bytes = 0}}, "bucket_bytes is 0", "1 or more"},
  }));
  CHECK_THROWS_MATCHES(Run(Group::single(), options), OptionError, Says({name, fix}));
}

TEST_CASE("a run with no dataset refuses a length in epochs that never end", "[run]") {
  Toy toy(Group::single(), {.micro_batch = 1, .length = epochs(2)});
  CHECK_THROWS_MATCHES(toy.run.steps(), OptionError, Says({"epochs(2)", "max_steps_per_epoch"}));
}

TEST_CASE("attach refuses what a run cannot train", "[run]") {
  Run run(Group::single(), {.micro_batch = 1});
  OneWeight model(torch::kCPU), other(torch::kCPU), elsewhere(torch::kMeta);
  torch::optim::LBFGS lbfgs(model.parameters());
  torch::optim::SGD sgd(model.parameters(), 1.0), elsewhere_sgd(elsewhere.parameters(), 1.0);
  CHECK_THROWS_MATCHES(run.attach("a", model, lbfgs), OptionError, Says({"LBFGS", "closure"}));
  CHECK_THROWS_MATCHES(run.attach("b", other, sgd), OptionError, Says({"not the model's"}));
  CHECK_THROWS_MATCHES(run.attach("c", elsewhere, elsewhere_sgd), OptionError,
                       Says({"meta", "group.device()"}));
  CHECK_THROWS_MATCHES(run.attach("d", model, sgd, constant(), {.max_grad_norm = -1}), OptionError,
                       Says({"max_grad_norm is -1"}));
  CHECK_THROWS_MATCHES(run.steps(), UsageError, Says({"call attach"}));
}

TEST_CASE("the likely mistakes in a loop are explained", "[run]") {
  const auto explains = [](const char* advice, const std::function<void(Toy&, Step<Positions>&)>& body) {
    Toy toy(Group::single(), {.batch = 2, .micro_batch = 1, .length = steps(2)});
    const auto loop = [&] {
      for (auto& step : toy.run.steps()) body(toy, step);
    };
    CHECK_THROWS_MATCHES(loop(), UsageError, Says({advice}));
  };
  const auto in_pass = [](Step<Positions>& step, const std::function<void()>& body) {
    for ([[maybe_unused]] auto& batch : step) body();
    step.update();
  };
  explains("call step.update()", [](Toy& toy, auto& step) { toy.backward(step); });
  explains("needs a loop", [](Toy&, auto& step) { step.update(); });
  explains("inside the loop", [](Toy& toy, auto& step) { step.backward_sum(toy.model.weight * 1, 1); });
  explains("out of that loop", [&](Toy&, auto& step) { in_pass(step, [&] { step.update(); }); });
  explains("instead of loss.backward()",
           [&](Toy& toy, auto& step) { in_pass(step, [&] { (toy.model.weight * 1).backward(); }); });
  explains("detach()",
           [&](Toy&, auto& step) { in_pass(step, [&] { step.backward_sum(torch::ones({}), 1); }); });
  explains("add the losses", [&](Toy& toy, auto& step) {
    in_pass(step, [&] {
      for (int call = 0; call < 2; ++call) step.backward_sum(toy.model.weight * 1, 1);
    });
  });
  explains("left early", [](Toy&, auto& step) {
    for ([[maybe_unused]] auto& batch : step) break;
    step.update();
  });
  explains("update it first", [](Toy& toy, auto& step) {
    for (int pass = 0; pass < 2; ++pass) toy.backward(step);
  });
  explains("before that call", [](Toy& toy, auto&) { toy.run.add("late", toy.model.weight); });
}

TEST_CASE("an empty module is refused", "[run]") {
  CHECK_THROWS_MATCHES(weights_digest(torch::nn::Linear(nullptr)), OptionError, Says({"empty", "construct"}));
}

}  // namespace mistakes_test
