#include <lockstep/lockstep.hpp>

namespace memory_api {

TEST_CASE("api: a loop of one's own saves memory", "[api]") {
  const auto group = lockstep::Group::single();
  torch::nn::Linear model(2, 2);
  model->to(torch::kBFloat16);
  lockstep::FusedAdamW optimizer(model->parameters(), 0.1);
  lockstep::DataParallel parallel(
      group, model, optimizer,
      {.full_determinism = true, .max_ranks = 8, .shard_optimizer = true, .master_weights = true});
  for (const auto index : parallel.begin_step(0, 16)) {
    const auto x = torch::full({2}, index, torch::kBFloat16);
    parallel.backward_mean(
        lockstep::recompute(model, [&](const auto& input) { return model(input); }, x).sum(), 1);
  }
  CHECK(parallel.update().applied());

  const lockstep::RunOptions run{.max_ranks = lockstep::BatchOptions{.max_ranks = 4}.max_ranks,
                                 .shard_optimizer = true};
  const lockstep::MemoryOptions options{
      .parameters = 1000,
      .micro_batches = 32,
      .world_size = 4,
      .full_determinism = true,
      .max_ranks = run.max_ranks,
      .shard_optimizer = run.shard_optimizer,
      .master_weights = lockstep::UpdateOptions{.master_weights = false}.master_weights,
      .moments = 2};
  const lockstep::RankMemory memory = lockstep::estimate_memory(options);
  CHECK((memory.weights == 4000 && memory.gradients == 4000 && memory.optimizer == 2000 &&
         memory.total() == 10'000));
}

}  // namespace memory_api
