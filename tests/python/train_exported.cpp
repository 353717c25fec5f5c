// `train_exported FOLDER RANKS` trains FOLDER/model.pt2 on the batches beside it, as architectures_test.py
// does.
#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>

#include <fmt/ranges.h>
#include <torch/optim/sgd.h>

#include <fstream>

namespace {

void train(const lockstep::Group& group, const std::filesystem::path& folder) {
  constexpr std::int64_t steps = 3;
  lockstep::Run run(group, {.batch = 2,
                            .micro_batch = 1,
                            .length = lockstep::steps(steps),
                            .full_determinism = true,
                            .report = {.progress = false}});
  lockstep::CompiledModel model(folder / "model.pt2");
  torch::optim::SGD optimizer(model.parameters(), 0.05);
  run.attach("model", model, optimizer);
  const auto loss_of = [&](std::int64_t batch, std::int64_t seed) {
    const auto inputs = lockstep::load_safetensors(folder / fmt::format("{}.safetensors", batch)).tensors;
    torch::manual_seed(seed);
    return model.loss(inputs);
  };

  std::vector<double> losses;
  for (auto& step : run.steps()) {
    for ([[maybe_unused]] auto& positions : step) {
      const auto index = step.micro_batch_index();
      const auto [loss, weight] = loss_of(2 * (step.number() - 1) + index, 100 * step.number() + index);
      step.backward_mean(loss, weight);
    }
    losses.push_back(step.update().loss);
  }
  if (!group.is_main()) return;

  model.eval();
  double sum = 0, weights = 0;
  for (std::int64_t batch = 0; batch < 2 * steps; ++batch) {
    const auto [loss, weight] = loss_of(batch, batch);
    sum += (loss * weight).item<double>();
    weights += weight.item<double>();
  }
  losses.push_back(sum / weights);
  std::ofstream(folder / "result.json")
      << fmt::format(R"({{"losses": {}, "weights": {}}})", losses, lockstep::weights_digest(model));
}

}  // namespace

int main(int argc, char** argv) {
  return lockstep::launch(argc, argv, {.nproc = std::stoi(argv[2]), .device = lockstep::DeviceChoice::cpu},
                          [&](lockstep::Group& group) { train(group, argv[1]); });
}
