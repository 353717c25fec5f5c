// A loop of your own on several processes: the five components and DataParallel, with no Run.
// `components [RANKS]` ends with the same weights on any number of ranks.
#include <lockstep/comm/launch.hpp>
#include <lockstep/plan/iterable_shard.hpp>
#include <lockstep/plan/rampup.hpp>
#include <lockstep/plan/sampler.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/train/data_parallel.hpp>
#include <lockstep/train/model.hpp>
#include <lockstep/train/scheduler.hpp>

#include <torch/torch.h>

#include <cstdlib>

namespace {

constexpr std::uint64_t seed = 42;
constexpr std::int64_t dataset_size = 500;
constexpr std::int64_t micro_batch = 8;
constexpr std::int64_t epochs = 8;

/// A micro-batch of points on a sine. Their noise belongs to their positions, so it is fresh in every epoch.
std::pair<torch::Tensor, torch::Tensor> load(const lockstep::ShardBatch<std::int64_t>& batch,
                                             std::size_t first, torch::Device device) {
  std::vector<torch::Tensor> inputs, targets;
  for (auto i = first; i < std::min(first + micro_batch, batch.items.size()); ++i) {
    const auto x = torch::full({1}, 6.0 * static_cast<double>(batch.items[i]) / dataset_size - 3);
    inputs.push_back(x + 0.05 * torch::randn({1}, lockstep::seed_worker(seed, batch.position(i))));
    targets.push_back(x.sin());
  }
  return {torch::stack(inputs).to(device), torch::stack(targets).to(device)};
}

/// Held-out inputs, as a stream.
struct Grid {
  int at = 0;

  std::optional<float> next() {
    return at <= 100 ? std::optional(0.06F * static_cast<float>(at++) - 3) : std::nullopt;
  }
  void reset() { at = 0; }
};

/// The mean squared error over the stream, of which each rank takes its part.
double evaluate(const lockstep::Group& group, torch::nn::Sequential& model) {
  const torch::NoGradGuard no_grad;
  model->eval();
  double error = 0;
  std::int64_t count = 0;
  for (auto& batch : lockstep::IterableDatasetShard(Grid{}, {.batch_size = 16, .layout = group.layout()})) {
    const auto real = std::ssize(batch.items) - batch.padding;
    const auto x = torch::tensor(batch.items).narrow(0, 0, real).unsqueeze(1).to(group.device());
    error += (model->forward(x) - x.sin()).square().sum().item<double>();
    count += real;
  }
  model->train();
  return group.all_reduce(error) / static_cast<double>(group.all_reduce(count));
}

void train(const lockstep::Group& group) {
  lockstep::enable_full_determinism({.seed = seed});
  torch::nn::Sequential model(torch::nn::Linear(1, 64), torch::nn::Tanh(), torch::nn::Dropout(0.02),
                              torch::nn::Linear(64, 1));
  model->to(group.device());
  torch::optim::AdamW optimizer(model->parameters(), 3e-2);

  lockstep::DataParallel parallel(group, model, {.full_determinism = true, .seed = seed});
  lockstep::RampupBatchManager rampup({.start = 8, .increment = 8, .final_size = 40, .samples = 800});
  lockstep::DistributedSampler sampler({.size = dataset_size,
                                        .layout = group.layout(),
                                        .seed = seed,
                                        .remainder = lockstep::Remainder::uneven,
                                        .sharding = lockstep::Sharding::split_batches,
                                        .micro_batch = micro_batch});
  const auto schedule =
      lockstep::cosine({.warmup = lockstep::updates(10), .end = lockstep::samples(epochs * dataset_size)});
  lockstep::ProcessAwareScheduler scheduler(optimizer, schedule, {.layout = group.layout()});

  while (sampler.epoch() < epochs) {
    const auto batch = sampler.next_batch(rampup.batch_size());  // this rank's share of the step
    if (!batch) {
      group.print("epoch {}: {} steps, batch {}, error {:.4f}", sampler.epoch(), rampup.steps(),
                  rampup.batch_size(), evaluate(group, model));
      continue;
    }
    const auto step = sampler.last_step();  // over all ranks
    parallel.begin_step(rampup.steps(), step.micro_batches);
    for (std::size_t first = 0; first < batch->items.size(); first += micro_batch) {
      const auto [x, y] = load(*batch, first, group.device());
      parallel.backward_mean(torch::mse_loss(model->forward(x), y), x.size(0));
    }
    if (parallel.reduce().applied()) {
      optimizer.step();
      scheduler.step({.updates = 1, .samples = step.samples});
    }
    rampup.update(step.samples);
  }
  group.print("{} ranks: weights {:016x}", group.size(), lockstep::weights_digest(model));
}

}  // namespace

int main(int argc, char** argv) {
  // NOLINTNEXTLINE(bugprone-unchecked-string-to-number-conversion): launch refuses 0.
  return lockstep::launch(argc, argv, {.nproc = argc > 1 ? std::atoi(argv[1]) : 2}, train);
}
