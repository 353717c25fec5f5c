#include <lockstep/comm/group.hpp>
#include <lockstep/data/torch_loader.hpp>
#include <lockstep/plan/describe.hpp>
#include <lockstep/plan/rampup.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/train/scheduler.hpp>

namespace component_guides_test {
using namespace lockstep;

TEST_CASE("a sampler gives a rank its share of each epoch", "[guide]") {
  const Layout layout{.rank = 1, .world_size = 4};
  std::int64_t seen = 0;
  DistributedSampler sampler({.size = 1000, .layout = layout, .seed = 42, .batch_size = 32});
  while (sampler.epoch() < 3) {
    while (const auto batch = sampler.next_batch()) {
      seen += std::ssize(batch->items) - batch->padding;
    }
  }
  CHECK(seen == 3 * sampler.size());
  sampler.set_epoch(0);
  for (const std::int64_t index : sampler) seen += index;
  const DistributedSampler::State state = sampler.state();
  sampler.restore(state);
  sampler.reset();
  CHECK(sampler.batches() == 8);
  CHECK(sampler.padding() == 0);
  CHECK(sampler.position() == 0);
  CHECK(sampler.sharded());

  SamplerOptions options{.size = 9,
                         .shuffle = true,
                         .remainder = Remainder::pad,
                         .order = Order::keyed,
                         .sharding = Sharding::strided,
                         .devices = 1};
  options.order = Order::pytorch;
  options.remainder = GENERATE(Remainder::drop, Remainder::uneven);
  options.sharding = GENERATE(Sharding::batches, Sharding::split_batches);
  CHECK(DistributedSampler(options).options().size == 9);

  const Permutation order(1000, derive_seed(42, Purpose::shuffle, 0));
  std::array<std::int64_t, 2> indices{};
  order.fill(1, indices, 4);
  CHECK(indices[1] == order.at(5));
  CHECK(order.size() == 1000);
}

struct Records {
  std::int64_t at = 0;

  std::optional<std::string> next() { return at < 100 ? std::optional(std::to_string(at++)) : std::nullopt; }
  std::int64_t skip(std::int64_t count) {
    count = std::min(count, 100 - at);
    at += count;
    return count;
  }
  void reset() { at = 0; }
};
static_assert(StreamSource<Records>);

TEST_CASE("a shard gives a rank its share of a stream", "[guide]") {
  const Layout layout{.rank = 1, .world_size = 4};
  std::int64_t seen = 0;
  IterableDatasetShard shard(Records{}, {.batch_size = 8, .layout = layout});
  for (auto& batch : shard) {
    seen += std::ssize(batch.items) - batch.padding;
  }
  CHECK(seen == 24);
  CHECK(shard.epoch() == 1);
  CHECK(!shard.batches());
  CHECK(shard.sharded());
  shard.set_epoch(0);
  shard.reset();
  shard.restore(shard.state());
  ShardBatch<std::string> batch = *shard.next_batch(2);
  CHECK(batch.position(1) == 3);
  CHECK(batch.for_device(0).size() == 2);
  CHECK(batch.first_position == 2);
  CHECK(batch.stride == 1);
  CHECK(batch.devices == 1);

  const ShardOptions options{.drop_last = true,
                             .split_batches = true,
                             .devices = 1,
                             .already_sharded = true,
                             .max_steps_per_epoch = 2};
  IterableDatasetShard own(Records{}, options);
  const auto loader = torch::data::make_data_loader(TorchStream(own));
  for (auto& items : *loader) CHECK(items.size() == 1);
}

struct Noise {
  std::size_t size() const { return 8; }
  torch::Tensor get(std::size_t, at::Generator& generator) const { return torch::rand({1}, generator); }
};
static_assert(SeededSamples<Noise>);

TEST_CASE("LibTorch's loader, and seeding", "[guide]") {
  TorchSampler sampler({.size = 8}, BatchSchedule(4));
  const auto loader = torch::data::make_data_loader(SeededDataset(Noise{}), sampler, {});
  for (auto& batch : sampler.epoch_of(*loader)) CHECK(batch.size() == 4);
  const LoadedBatch last = sampler.last_batch();
  const TorchSampler::State state = sampler.state();
  sampler.restore(state);
  CHECK(last.samples == 4);
  CHECK(last.padding == 0);
  CHECK(sampler.last_step().samples == 4);
  CHECK(sampler.epoch() == 1);

  set_seed(42);
  const GeneratorState generators = generator_state(torch::kCPU);
  restore_generator_state(generators);
  CHECK(seed_worker(42, 7).defined());
  const DeterminismOptions invalid{.threads = 0,
                                   .warn_only = true,
                                   .cuda_launch_blocking = false,
                                   .fill_uninitialized_memory = false,
                                   .seed = 42};
  CHECK_THROWS_AS(enable_full_determinism(invalid), OptionError);
}

TEST_CASE("batch schedules and the step plan", "[guide]") {
  const auto ramp = BatchSchedule::ramp({.start = 32, .increment = 32, .final_size = 256, .samples = 50'000});
  const auto by_samples = BatchSchedule::parse("0:32 1.5M:64");
  const auto by_tokens = BatchSchedule::parse("0:768 250B:1536", 4096);
  const auto per_device = BatchSchedule::per_device_ramp(
      {.start = 0.5, .increment = 0.5, .final_size = 2, .samples = 10'000, .devices = 8});
  static_assert(std::is_aggregate_v<PerDeviceRampOptions>);
  CHECK(by_samples == BatchSchedule::thresholds({BatchStage{.from = 0, .size = 32}, {1'500'000, 64}}));
  CHECK(by_tokens.largest_size() == 1536);
  CHECK(by_tokens.stages().size() == 2);
  CHECK(by_tokens.stage_at(0) == 0);
  CHECK(per_device.rounded_down(4).size_at(0) == BatchSchedule::per_device(0.5, 8).size_at(0));
  CHECK(BatchSchedule::parse_ramp("32:32:50K", 256, RampRule::maxtext).describe() == ramp.describe());
  CHECK(RampupBatchManager(RampOptions{4, 4, 8, 64, RampRule::megatron}).ramp_samples() == 64);

  const Layout layout{.rank = 0, .world_size = 2};
  std::int64_t micro_batches = 0;
  RampupBatchManager rampup(ramp);
  while (rampup.ramping()) {
    micro_batches += rampup.accumulation(16, layout);
    rampup.update();
  }
  CHECK(rampup.steps() == rampup.ramp_steps());
  CHECK(micro_batches * 32 == rampup.samples());
  rampup.update(rampup.batch_size() - 1);
  RampupBatchManager(rampup.schedule(), 0).restore(RampupBatchManager::State(rampup.state()));

  const auto epoch_end = GENERATE(EpochEnd::short_step, EpochEnd::drop, EpochEnd::carry);
  const StepPlan plan(
      StepPlanOptions{.dataset_size = 8, .batch = 4, .epoch_end = epoch_end, .max_steps_per_epoch = 9});
  const PlannedStep step = plan.next(plan.after_steps(1));
  CHECK(step == plan.at(1));
  CHECK(step == plan.at_position(7));
  CHECK(step.ends_epoch());
  CHECK(step.size == 4);
  CHECK(step.before == Progress{.steps = 1, .samples = 4, .position = 4, .epoch = 0, .steps_in_epoch = 1});
  CHECK(step.after == plan.reaching(epochs(1)));
  CHECK(plan.extent(epochs(1), 2).tokens == 16);

  const std::string text = describe_run({.plan = {.dataset_size = 60'000, .batch = ramp},
                                         .length = epochs(5),
                                         .micro_batch = 16,
                                         .world_size = 3,
                                         .schedule = cosine({.warmup = updates(200)}),
                                         .lr = 3e-4});
  CHECK(text != describe_run(DescribeOptions{.plan = plan.options(), .tokens_per_sample = 2}));
}

}  // namespace component_guides_test
