// The components with LibTorch's own loader and optimizer, in one process.
// It trains twice, once straight through and once with a restart in mid-epoch, and gets the same weights.
#include <lockstep/data/torch_loader.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/train/scheduler.hpp>

#include <torch/torch.h>

#include <sstream>

namespace {

constexpr std::uint64_t seed = 42;
constexpr std::int64_t dataset_size = 500;
constexpr std::int64_t epochs = 4;

/// Points on a sine, with fresh noise in every epoch.
struct NoisySine {
  std::size_t size() const { return dataset_size; }

  torch::data::Example<> get(std::size_t index, at::Generator& generator) const {
    const auto x = torch::full({1}, 6.0 * static_cast<double>(index) / dataset_size - 3);
    return {x + 0.05 * torch::randn({1}, generator), x.sin()};
  }
};

/// The components' states are plain structs. `fields` lists their members for any file format.
struct Snapshot {
  std::stringstream model;
  std::stringstream optimizer;
  lockstep::TorchSampler::State sampler;
  lockstep::SchedulerState scheduler;
  lockstep::GeneratorState generators;
};

/// Returns the weights at the end, or after `stop_after` updates.
torch::Tensor train(std::optional<Snapshot>& snapshot, int workers,
                    std::optional<std::int64_t> stop_after = {}) {
  lockstep::set_seed(seed);
  torch::nn::Sequential model(torch::nn::Linear(1, 64), torch::nn::Tanh(), torch::nn::Dropout(0.02),
                              torch::nn::Linear(64, 1));
  torch::optim::AdamW optimizer(model->parameters(), 3e-2);

  // With several processes, give group.layout() here and reduce with DataParallel, as examples/components
  // does.
  const lockstep::Layout layout{.rank = 0, .world_size = 1};
  const auto ramp =
      lockstep::BatchSchedule::ramp({.start = 8, .increment = 8, .final_size = 32, .samples = 600});
  lockstep::TorchSampler sampler({.size = dataset_size, .layout = layout, .seed = seed}, ramp);
  auto dataset = lockstep::SeededDataset(NoisySine{}).map(torch::data::transforms::Stack<>());
  auto loader =
      torch::data::make_data_loader(dataset, sampler, torch::data::DataLoaderOptions().workers(workers));

  const auto schedule =
      lockstep::cosine({.warmup = lockstep::updates(10), .end = lockstep::samples(epochs * dataset_size)});
  lockstep::ProcessAwareScheduler scheduler(optimizer, schedule, {.layout = layout});

  if (snapshot) {
    torch::load(model, snapshot->model);
    torch::load(optimizer, snapshot->optimizer);
    sampler.restore(snapshot->sampler);
    scheduler.restore(snapshot->scheduler);
    lockstep::restore_generator_state(snapshot->generators);
  }

  const auto weights = [&] { return torch::nn::utils::parameters_to_vector(model->parameters()); };
  double last_loss = 0;
  while (sampler.epoch() < epochs) {
    for (auto& batch : sampler.epoch_of(*loader)) {
      optimizer.zero_grad();
      const auto loss = torch::mse_loss(model->forward(batch.data), batch.target);
      loss.backward();
      optimizer.step();
      scheduler.step({.updates = 1, .samples = sampler.last_batch().samples});
      last_loss = loss.item<double>();

      if (scheduler.applied().updates == stop_after) {
        snapshot = Snapshot{{}, {}, sampler.state(), scheduler.state(), lockstep::generator_state()};
        torch::save(model, snapshot->model);
        torch::save(optimizer, snapshot->optimizer);
        return weights();
      }
    }
    fmt::print("  epoch {}: {} updates, lr {:.5f}, loss {:.5f}\n", sampler.epoch(),
               scheduler.applied().updates, scheduler.lr(), last_loss);
  }
  return weights();
}

}  // namespace

int main() {
  lockstep::enable_full_determinism();
  std::optional<Snapshot> snapshot;

  fmt::print("Straight through, with no workers:\n");
  const auto unbroken = train(snapshot, 0);

  fmt::print("With 2 workers until update 50, then restarted with 3:\n");
  train(snapshot, 2, 50);
  const auto resumed = train(snapshot, 3);

  const bool same = torch::equal(unbroken, resumed);
  fmt::print("The weights are {}.\n", same ? "the same, bit for bit" : "DIFFERENT");
  return same ? 0 : 1;
}
