#include "support/toy.hpp"

namespace exceptions_test {
using namespace lockstep;
using namespace support;

/// Throws in step 3, before or after its update.
void train_until_exception(Toy& toy, bool after_update) {
  for (auto& step : toy.run.steps()) {
    toy.backward(step);
    if (step.number() == 3 && !after_update) throw InjectedFailure();
    step.update();
    if (step.number() == 3) throw InjectedFailure();
  }
}

TEST_CASE("after an exception that follows an update, a run neither saves nor goes on", "[run]") {
  const TempDir folder;
  const RunOptions options{
      .micro_batch = 1, .length = steps(5), .checkpoints = {.directory = folder.path(), .every = steps(1)}};
  {
    Toy toy(Group::single(), options);
    CHECK_THROWS_AS(train_until_exception(toy, true), InjectedFailure);
    CHECK_THROWS_MATCHES(toy.run.checkpoint(), UsageError, Says({"step 3", "applied twice", "new Run"}));
    CHECK_THROWS_MATCHES(toy.run.steps(), UsageError, Says({"step 3", "applied twice"}));
  }
  Toy resumed(Group::single(), options);
  for (auto& step : resumed.run.steps()) resumed.train(step);
  CHECK(resumed.model.weight.item<double>() == 1 - 5);
}

TEST_CASE("after an exception that precedes the update, a run saves and repeats the step", "[run]") {
  const TempDir folder;
  Toy toy(Group::single(),
          {.micro_batch = 1, .length = steps(5), .checkpoints = {.directory = folder.path()}});
  CHECK_THROWS_AS(train_until_exception(toy, false), InjectedFailure);
  toy.run.checkpoint();
  CHECK(newest_checkpoint(folder.path())->step == 2);
  for (auto& step : toy.run.steps()) toy.train(step);
  CHECK(toy.model.weight.item<double>() == 1 - 5);
}

struct FailingOptimizer : torch::optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure) override { throw InjectedFailure(); }
};

TEST_CASE("a run whose optimizer has thrown refuses further use", "[run]") {
  Run run(Group::single(), quiet({.micro_batch = 1}));
  OneWeight model(torch::kCPU);
  FailingOptimizer optimizer(model.parameters(), 1.0);
  run.attach("model", model, optimizer);
  for (auto& step : run.steps()) {
    for ([[maybe_unused]] auto& batch : step) step.backward_sum(model.weight * 1, 1);
    CHECK_THROWS_AS(step.update(), InjectedFailure);
    CHECK_THROWS_MATCHES(step.update(), UsageError, Says({"step 1 failed halfway"}));
    break;
  }
  CHECK_THROWS_MATCHES(run.checkpoint(), UsageError, Says({"step 1"}));
}

/// In step n, the backward of micro-batch n - 1 throws and is caught. The last step has no failure.
const RankProgram catches_backward("catches_backward", [](Group& group, const Json&) {
  Toy toy(group, {.batch = 4,
                  .micro_batch = 1,
                  .length = steps(5),
                  .full_determinism = true,
                  .reduction = {.bucket_bytes = 1024}});
  Json skips;
  for (auto& step : toy.run.steps()) {
    for ([[maybe_unused]] auto& batch : step) {
      const auto loss = toy.model.weight * 1;
      if (step.micro_batch_index() == step.number() - 1) fail_in_backward(loss);
      ignoring_failure([&] { step.backward_mean(loss, 1); });
    }
    skips.push_back(step.update().skip);
  }
  return Json{skips, toy.model.weight.item<double>()};
});

TEST_CASE("a step in which any backward threw is skipped, on any layout", "[run][device]") {
  Json skips(4, Skip::backward_failed);
  skips.push_back(Skip::none);
  CHECK(agreed(catches_backward.run(GENERATE(1, 2, 5))) == Json{skips, 0});
}

/// Two models in one pass. The first's update is skipped in step 1, and the second's in step 2.
const RankProgram own_buffers("own_buffers", [](Group& group, const Json&) {
  Run run(group, quiet({.micro_batch = 1, .length = steps(2)}));
  OneWeight first(group.device()), second(group.device());
  auto first_sum = first.register_buffer("sum", torch::zeros({}, group.device()));
  auto second_sum = second.register_buffer("sum", torch::zeros({}, group.device()));
  torch::optim::SGD first_optimizer(first.parameters(), 1.0), second_optimizer(second.parameters(), 1.0);
  const auto one = run.attach("first", first, first_optimizer);
  const auto other = run.attach("second", second, second_optimizer);
  for (auto& step : run.steps()) {
    for ([[maybe_unused]] auto& batch : step) {
      first_sum += step.number() == 1 ? NAN : 3;
      second_sum += step.number() == 2 ? NAN : 7;
      step.backward_sum(one, first.weight * first_sum.clone(), 1);
      step.backward_sum(other, second.weight * second_sum.clone(), 1);
    }
    step.update(one);
    step.update(other);
  }
  return Json{first_sum.item<double>(), second_sum.item<double>()};
});

TEST_CASE("buffers follow the update of their own model", "[run][device]") {
  CHECK(agreed(own_buffers.run(2)) == Json{3, 7});
}

}  // namespace exceptions_test
