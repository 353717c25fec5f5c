#include <lockstep/lockstep.hpp>

#include "support/files.hpp"

namespace job_guides_test {

std::vector<double> train(const lockstep::Group& group, const std::filesystem::path& directory) {
  lockstep::Run run(group, {.batch = 16,
                            .micro_batch = 8,
                            .length = lockstep::steps(100),
                            .checkpoints = {.directory = directory, .every = lockstep::steps(40)}});
  const auto inputs = torch::randn({256, 8});
  lockstep::InMemory dataset(std::pair(inputs, inputs.sum(1, true)));
  torch::nn::Linear model(8, 1);
  model->to(group.device());
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);
  std::vector<double> losses;

  run.attach("model", model, optimizer);  // trains and saves these
  run.add("losses", losses);              // saves this too

  for (auto& step : run.steps(dataset)) {  // restores the newest checkpoint, if there is one
    for (auto& [x, y] : step) step.backward_mean(torch::mse_loss(model(x), y), x.size(0));
    losses.push_back(step.update().loss);
  }
  return losses;
}

TEST_CASE("one function starts a run and resumes it", "[guide]") {
  const support::TempDir folder;
  const auto unbroken = train(lockstep::Group::single(), folder.path());
  CHECK(unbroken.size() == 100);
  CHECK(lockstep::list_checkpoints(folder.path()).size() == 3);

  CHECK(std::filesystem::remove_all(folder / "step-0000000100") > 0);
  CHECK(lockstep::list_checkpoints(folder.path()).back().step == 80);
  CHECK(train(lockstep::Group::single(), folder.path()) == unbroken);
}

}  // namespace job_guides_test
