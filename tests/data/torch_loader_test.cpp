#include <lockstep/data/torch_loader.hpp>

#include "support/errors.hpp"

namespace torch_loader_test {
using namespace lockstep;
using support::Says;
using torch::data::DataLoaderOptions;
using torch::data::make_data_loader;
using Values = std::vector<std::int64_t>;

struct Indices : torch::data::Dataset<Indices, std::int64_t> {
  std::int64_t broken = -1;

  std::int64_t get(std::size_t index) override {
    if (static_cast<std::int64_t>(index) == broken) throw std::runtime_error("unreadable");
    return static_cast<std::int64_t>(index);
  }
  std::optional<std::size_t> size() const override { return 16; }
};

struct Draws {
  std::size_t size() const { return 8; }
  std::int64_t get(std::size_t, at::Generator& generator) const {
    return torch::randint(std::int64_t{1} << 62, {1}, generator, torch::kLong).item<std::int64_t>();
  }
};

Values flatten(auto&& batches) {
  Values values;
  for (const auto& batch : batches) values.insert(values.end(), batch.begin(), batch.end());
  return values;
}

TEST_CASE("LibTorch's loader gets a new order each epoch, however it is iterated", "[data]") {
  const auto workers = GENERATE(0U, 2U);
  const SamplerOptions options{.size = 16, .layout = {1, 2}, .seed = 3};
  DistributedSampler reference(options);
  const TorchSampler followed(options);
  const TorchSampler handed_over(options);
  const auto loader = make_data_loader(Indices(), followed, DataLoaderOptions(3).workers(workers));
  const auto bare = make_data_loader(Indices(), handed_over, DataLoaderOptions(3).workers(workers));
  std::set<Values> orders;
  for (int epoch = 0; epoch < 3; ++epoch) {
    const auto order = reference.next_batch(8)->items;
    reference.next_batch();
    CHECK(followed.epoch() == epoch);
    CHECK(flatten(followed.epoch_of(*loader)) == order);
    CHECK(flatten(*bare) == order);
    orders.insert(order);
  }
  CHECK(orders.size() == 3);
  CHECK_THROWS_MATCHES(handed_over.state(), UsageError, Says({"epoch_of"}));
}

TEST_CASE("LibTorch's loader resumes after the batch that the loop had, not what was fetched", "[data]") {
  const auto make_sampler = [] {
    return TorchSampler({.size = 16, .layout = {0, 2}}, BatchSchedule::parse("0:2 6:4"));
  };
  const auto unbroken = make_sampler();
  const auto whole = make_data_loader(Indices(), unbroken, DataLoaderOptions());
  const auto first_epoch = flatten(unbroken.epoch_of(*whole));
  const auto second_epoch = flatten(unbroken.epoch_of(*whole));
  for (int stop = 1; stop <= 6; ++stop) {
    const auto sampler = make_sampler();
    const auto loader = make_data_loader(Indices(), sampler, DataLoaderOptions().workers(3));
    auto rest = first_epoch;
    int batches = 0;
    for (const auto& batch : sampler.epoch_of(*loader)) {
      rest.erase(rest.begin(), rest.begin() + std::ssize(batch));
      if (++batches == stop) break;
    }
    auto resumed = make_sampler();
    const auto fresh = make_data_loader(Indices(), resumed, DataLoaderOptions().workers(1));
    resumed.restore(sampler.state());
    CHECK(flatten(resumed.epoch_of(*fresh)) == rest);
    CHECK(flatten(resumed.epoch_of(*fresh)) == second_epoch);
    CHECK(flatten(sampler.epoch_of(*loader)) == rest);  // The same loader goes on after a break.
  }
}

TEST_CASE("a seeded dataset draws anew for each sample, alike for any number of workers", "[data]") {
  const auto two_epochs = [](std::size_t workers) {
    const TorchSampler sampler({.size = 8, .seed = 1});
    const auto loader =
        make_data_loader(SeededDataset(Draws()), sampler, DataLoaderOptions(3).workers(workers));
    const auto first = flatten(sampler.epoch_of(*loader));
    return flatten(std::vector{first, flatten(sampler.epoch_of(*loader))});
  };
  const auto draws = two_epochs(0);
  CHECK(std::set(draws.begin(), draws.end()).size() == 16);
  CHECK(two_epochs(4) == draws);
}

TEST_CASE("a failing sample leaves the sampler at the last good batch", "[data]") {
  const TorchSampler sampler({.size = 16, .shuffle = false});
  Indices dataset;
  dataset.broken = 5;
  const auto loader = make_data_loader(dataset, sampler, DataLoaderOptions(2).workers(2));
  for (int attempt = 0; attempt < 2; ++attempt) {
    CHECK_THROWS_AS(flatten(sampler.epoch_of(*loader)), torch::data::WorkerException);
    CHECK(sampler.state().sampler.position == 4);
  }
}

TEST_CASE("the loader's sampler reports padding, and refuses what it cannot follow", "[data]") {
  const TorchSampler sampler({.size = 16, .layout = {2, 3}, .remainder = Remainder::pad});
  const auto loader = make_data_loader(Indices(), sampler, DataLoaderOptions(4));
  flatten(sampler.epoch_of(*loader));
  CHECK(sampler.last_batch().samples == 4);
  CHECK(sampler.last_batch().padding == 1);
  CHECK_THROWS_MATCHES(flatten(TorchSampler({.size = 16}).epoch_of(*loader)), UsageError,
                       Says({"another sampler"}));

  const auto unordered = make_data_loader(Indices(), sampler, DataLoaderOptions(4).enforce_ordering(false));
  CHECK_THROWS_MATCHES(sampler.epoch_of(*unordered), UsageError, Says({"enforce_ordering"}));
}

TEST_CASE("a stream shard feeds LibTorch's loader", "[data]") {
  IterableDatasetShard shard(Values{0, 1, 2, 3, 4, 5, 6}, {.batch_size = 2, .layout = {1, 2}});
  const auto loader = make_data_loader(TorchStream(shard), DataLoaderOptions());
  for (int epoch = 0; epoch < 2; ++epoch) CHECK(flatten(*loader) == Values{2, 3, 6, 0});
  const auto threaded = make_data_loader(TorchStream(shard), DataLoaderOptions().workers(1));
  CHECK_THROWS_AS(flatten(*threaded), torch::data::WorkerException);
}

}  // namespace torch_loader_test
