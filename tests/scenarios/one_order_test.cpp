// The components beside what a Run really reads.
#include "support/training.hpp"

namespace one_order_test {
using namespace lockstep;
using namespace support;

constexpr std::uint64_t seed = 21;
constexpr std::int64_t dataset_size = 203;
constexpr std::int64_t micro_batch = 3;
const auto ramp = BatchSchedule::parse("0:4 24:20");

/// A sample is its number and its generator's key.
std::string sample(std::int64_t number, const at::Generator& generator) {
  return fmt::format("{} {:x}", number, generator.current_seed());
}

struct Rows {
  std::int64_t size() const { return dataset_size; }
  std::string get(std::int64_t index, at::Generator& generator) const { return sample(index, generator); }
};

struct Files : Rows {
  Shards files{{100, 3, 0, 83, 17}, {.block_size = 8, .blocks = 3}};

  const Shards& shards() const { return files; }
};

struct Stream {
  std::int64_t at = 0;

  std::optional<std::int64_t> next() { return at < dataset_size ? std::optional(at++) : std::nullopt; }
  void reset() { at = 0; }
  std::string prepare(std::int64_t item, at::Generator& generator) const { return sample(item, generator); }
};

Json samples_of(auto& step) {
  auto samples = Json::array();
  for (auto& batch : step) {
    for (const auto& text : batch) samples.push_back(text);
  }
  return samples;
}

// Each of these gives this rank's samples, step by step, for two epochs.

Json read_run(const Group& group, auto&& source, RunOptions options) {
  options.seed = seed;
  options.micro_batch = micro_batch;
  options.length = epochs(2);
  Run run(group, quiet(options));
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), 0.0);
  run.attach("model", model, optimizer);
  Json steps;
  for (auto& step : run.steps(source)) {
    steps.push_back(samples_of(step));
    for ([[maybe_unused]] auto& batch : step) step.backward_sum(model.weight * 1, 1);
    step.update();
  }
  return steps;
}

Json read_loader(const Group& group, const auto& source, EpochEnd epoch_end, const LoaderOptions& options,
                 std::optional<int> max_ranks) {
  Loader loader(source,
                {.seed = seed,
                 .batch = ramp,
                 .micro_batch = micro_batch,
                 .epoch_end = epoch_end,
                 .loader = options,
                 .max_ranks = max_ranks},
                group);
  Json steps;
  for (int epoch = 0; epoch < 2; ++epoch) {
    for (auto& step : loader) steps.push_back(samples_of(step));
  }
  return steps;
}

Json samples_in(const ShardBatch<std::int64_t>& batch) {
  auto samples = Json::array();
  for (std::size_t i = 0; i < batch.items.size(); ++i)
    samples.push_back(sample(batch.items[i], seed_worker(seed, batch.position(i))));
  return samples;
}

/// Every step goes through a new sampler and a saved state.
Json read_sampler(const SamplerOptions& options) {
  RampupBatchManager rampup(ramp);
  Json steps;
  for (auto state = DistributedSampler(options).state(); state.epoch < 2;) {
    DistributedSampler sampler(options);
    sampler.restore(state);
    if (const auto batch = sampler.next_batch(rampup.batch_size())) {
      steps.push_back(samples_in(*batch));
      rampup.update(sampler.last_step().samples);
    }
    state = sampler.state();
  }
  return steps;
}

const RankProgram read_datasets("one order: datasets", [](Group& group, const Json&) {
  Json seen;
  const auto read = [&](const std::string& name, const auto& dataset, EpochEnd epoch_end,
                        const LoaderOptions& loader, std::optional<int> max_ranks = {}) {
    SamplerOptions options{.size = dataset_size,
                           .layout = group.layout(),
                           .seed = seed,
                           .shuffle = loader.shuffle,
                           .remainder = epoch_end == EpochEnd::drop ? Remainder::drop : Remainder::uneven,
                           .order = loader.order,
                           .sharding = Sharding::split_batches,
                           .micro_batch = micro_batch,
                           .max_ranks = max_ranks};
    if constexpr (requires { dataset.shards(); }) options.shards = dataset.shards();
    seen[name] = {{"run", read_run(group, dataset,
                                   {.batch = ramp,
                                    .epoch_end = epoch_end,
                                    .full_determinism = max_ranks.has_value(),
                                    .loader = loader,
                                    .max_ranks = max_ranks})},
                  {"loader", read_loader(group, dataset, epoch_end, loader, max_ranks)},
                  {"sampler", read_sampler(options)}};
  };
  read("plain", Rows{}, EpochEnd::short_step, {});
  read("plain, drop", Rows{}, EpochEnd::drop, {});
  read("plain, pytorch", Rows{}, EpochEnd::short_step, {.order = Order::pytorch});
  read("files", Files{}, EpochEnd::short_step, {});
  read("files, pytorch", Files{}, EpochEnd::short_step, {.order = Order::pytorch});
  read("files, in sequence", Files{}, EpochEnd::short_step, {.shuffle = false});
  read("plain, max_ranks", Rows{}, EpochEnd::short_step, {}, 4);
  return seen;
});

TEST_CASE("a sampler and a loader give each rank the samples and generators that a run does", "[data]") {
  for (const auto& seen : read_datasets.run(GENERATE(1, 3))) {
    for (const auto& [name, by] : seen.items()) {
      CAPTURE(name);
      CHECK(by["run"].size() >= 24);
      CHECK(by["sampler"] == by["run"]);
      CHECK(by["loader"] == by["run"]);
    }
    CHECK(seen["files"] != seen["plain"]);
    CHECK(seen["plain, pytorch"] != seen["plain"]);
    CHECK(seen["files, pytorch"] == seen["plain, pytorch"]);
  }
}

const RankProgram read_streams("one order: streams", [](Group& group, const Json&) {
  IterableDatasetShard shard(Stream{},
                             {.batch_size = 2 * micro_batch, .layout = group.layout(), .drop_last = true});
  Json steps;
  while (shard.epoch() < 2) {
    if (const auto batch = shard.next_batch()) steps.push_back(samples_in(*batch));
  }
  const RunOptions options{.batch = 2 * micro_batch * group.size(), .epoch_end = EpochEnd::drop};
  return Json{{"shard", steps}, {"run", read_run(group, Stream{}, options)}};
});

TEST_CASE("a stream shard gives the items that a run does, and its generators in the first epoch only",
          "[data]") {
  constexpr std::size_t steps_an_epoch = dataset_size / (4 * micro_batch);
  for (const auto& by : read_streams.run(2)) {
    REQUIRE(by["run"].size() == 2 * steps_an_epoch);
    REQUIRE(by["shard"].size() == 2 * steps_an_epoch);
    for (std::size_t step = 0; step < 2 * steps_an_epoch; ++step) {
      CHECK((by["shard"][step] == by["run"][step]) == (step < steps_an_epoch));
      for (std::size_t i = 0; i < 2 * micro_batch; ++i) {
        CHECK(std::stoi(by["shard"][step][i].get<std::string>()) ==
              std::stoi(by["run"][step][i].get<std::string>()));
      }
    }
  }
}

TEST_CASE("an order that cannot apply is refused, and so is a state of another order", "[data]") {
  Stream stream;
  const Files files;
  const LoaderOptions pytorch{.order = Order::pytorch};
  CHECK_THROWS_MATCHES(Loader(stream, {.loader = pytorch}), OptionError,
                       Says({"Order::pytorch", "a stream"}));
  CHECK_THROWS_MATCHES(Loader(files, {.loader = {.reading = Reading::per_rank, .order = Order::pytorch}}),
                       OptionError, Says({"Order::pytorch", "each rank"}));
  CHECK_THROWS_MATCHES(Loader(files, {.loader = pytorch}).restore(Loader(files, {}).state()), OptionError,
                       Says({"order: pytorch"}));
}

}  // namespace one_order_test
