#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include "support/files.hpp"

namespace step_test {

TEST_CASE("the calls of a step", "[run]") {
  lockstep::Run run(lockstep::Group::single(), {.batch = 2, .micro_batch = 2, .report = {.progress = false}});
  torch::nn::Linear model(1, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const lockstep::Trainee trainee = run.attach("model", model, optimizer);

  for (lockstep::Step<lockstep::Positions>& step : run.steps()) {
    CHECK(std::tuple(step.number(), step.epoch(), step.size(), step.micro_batches(), step.left_unused()) ==
          std::tuple(1, 0, 2, 1, 0));
    for (auto& positions : step) {
      CHECK(step.micro_batch_index() == 0);
      step.backward_sum(model->bias.sum(), positions.size);
      step.add_mean("one", 1, positions.size);
    }
    if (step.reduce().grad_norm > 0.1) step.skip_update();
    run.request_stop();
    CHECK(step.update().skip == lockstep::Skip::requested);
  }
  CHECK(run.ending() == lockstep::Ending::stopped);

  lockstep::Steps rest = run.steps();
  for (auto& step : rest) {
    for (auto& positions : step) step.backward_sum(trainee, model->bias.sum(), positions.size);
    step.reduce(trainee);
    const lockstep::UpdateResult result = step.update(trainee);
    CHECK(std::tuple(result.applied(), result.weight, result.lr) == std::tuple(true, 2, 0.1));
    CHECK(result.skip == lockstep::Skip::none);
    CHECK(result.skip != lockstep::Skip::non_finite);
    CHECK(std::isfinite(result.loss));
    CHECK(!result.metrics.contains("one"));

    for (auto& positions : step) step.backward_mean(trainee, model->bias.sum(), 0 * positions.size);
    CHECK(step.update(trainee).skip == lockstep::Skip::no_weight);
    run.finish();
  }
  CHECK(run.ending() != lockstep::Ending::interrupted);
  run.print("finished after {} steps", run.progress().steps);
}

}  // namespace step_test
