#include <lockstep/data/in_memory.hpp>
#include <lockstep/data/loader.hpp>
#include <lockstep/plan/sampler.hpp>
#include <lockstep/train/data_parallel.hpp>

namespace api_data_parallel {
using namespace lockstep;

TEST_CASE("api: DataParallel in a loop that says nothing of its steps", "[api]") {
  const auto group = Group::single();
  torch::nn::Linear model(4, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const auto my_micro_batches = torch::ones({6, 4}).split(2);
  const auto loss = [&](const torch::Tensor& batch) { return model(batch).square().mean(); };
  const auto before = loss(my_micro_batches[0]).item<double>();

  DataParallel parallel(group, model);
  for (const auto& batch : my_micro_batches) parallel.backward_mean(loss(batch), batch.size(0));
  parallel.reduce();  // the gradients are on the parameters
  optimizer.step();

  CHECK(loss(my_micro_batches[0]).item<double>() == Catch::Approx(0).margin(1e-6 * before + 1e-12));
}

TEST_CASE("api: DataParallel with every option, on a Loader's steps", "[api]") {
  torch::nn::Linear model(4, 1);
  const DataParallelOptions options{.full_determinism = false,
                                    .seed = 1,
                                    .max_grad_norm = 1.0,
                                    .max_non_finite = 3,
                                    .loss_scaler = LossScalerOptions{.initial_scale = 8},
                                    .expected_weight = 2,
                                    .reduction = {.overlap = false}};
  DataParallel parallel(Group::single(), model, options);
  InMemory dataset(torch::ones({8, 4}));
  std::int64_t steps_done = 0;
  for (auto& step : Loader(dataset, {.batch = 4, .micro_batch = 2, .loader = {.order = Order::pytorch}})) {
    CHECK(parallel.begin_step(steps_done++, step.micro_batches()).size() == 2);
    for (auto& batch : step) parallel.backward_sum(model(batch).sum(), batch.size(0));
    if (steps_done == 2) parallel.skip_update();
    const UpdateResult result = parallel.reduce();
    CHECK(result.skip != Skip::backward_failed);
    CHECK(result.applied() == (steps_done == 1));
  }
  CHECK(parallel.loss_scale() == 8);
  const DataParallel::State state = parallel.state();
  CHECK(state == UpdateState{.version = 1,
                             .nominal_weight = 2,
                             .non_finite_in_a_row = 0,
                             .scaler = {.scale = 8, .good_steps = 1}});
  parallel.restore({.scaler = {.scale = 4}});
  CHECK(parallel.loss_scale() == 4);
}

TEST_CASE("api: a sampler of many files, in whole micro-batches", "[api]") {
  DistributedSampler sampler({.layout = {.rank = 1, .world_size = 2},
                              .batch_size = 12,
                              .sharding = Sharding::split_batches,
                              .shards = Shards({1000, 3, 417}),
                              .micro_batch = 4});
  CHECK(sampler.options().size == 1420);
  CHECK(sampler.next_batch()->items.size() == 8);
  const StepSize step = sampler.last_step();
  CHECK((step.samples == 12 && step.micro_batches == 3));
  CHECK_THROWS_AS(DistributedSampler({.size = 9, .max_ranks = 4}), OptionError);
}

}  // namespace api_data_parallel
