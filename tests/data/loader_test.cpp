#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/in_memory.hpp>
#include <lockstep/data/loader.hpp>
#include <lockstep/data/padding.hpp>
#include <lockstep/data/subset.hpp>

#include <ATen/autocast_mode.h>

#include <atomic>
#include <random>
#include <set>

#include "data/batches.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace loader_test {
using namespace lockstep;
using namespace support;

/// Sample `index` is `make(index, generator)`.
template <class Make>
struct Made {
  std::int64_t count;
  Make make;

  std::int64_t size() const { return count; }
  auto get(std::int64_t index, at::Generator& generator) const { return make(index, generator); }
};
template <class Make>
Made(std::int64_t, Make) -> Made<Make>;

std::int64_t draw(at::Generator& generator) {
  return static_cast<std::int64_t>(generator.get<at::CPUGeneratorImpl>()->random64());
}

struct Counting {
  std::int64_t first = 0;
  std::int64_t end = 0;
  bool own = false;
  std::int64_t at = first;

  std::optional<std::int64_t> next() { return at < end ? std::optional(at++) : std::nullopt; }
  void reset() { at = first; }
  bool sharded() const { return own; }
};

TEST_CASE("every sample of every epoch has its own random numbers, the same on a rerun", "[data]") {
  Made dataset{8, [](std::int64_t, at::Generator& generator) { return draw(generator); }};
  const auto two_epochs = [&] {
    Loader loader(dataset, {.seed = 1, .batch = 2, .loader = {.workers = 4}});
    auto draws = read_epoch(loader);
    std::ranges::copy(read_epoch(loader), std::back_inserter(draws));
    return draws;
  };
  const auto draws = two_epochs();
  CHECK(std::set(draws.begin(), draws.end()).size() == 16);
  CHECK(two_epochs() == draws);
}

TEST_CASE("augmentation is the same for any workers and micro-batch, on the group's device",
          "[data][device]") {
  Made crops{12, [](std::int64_t index, at::Generator& generator) {
               std::this_thread::sleep_for(std::chrono::microseconds(std::random_device()() % 2000));
               const auto start = at::randint(90, {}, generator, at::kLong).item<std::int64_t>();
               return at::arange(100).add(100 * index).narrow(0, start, 10);
             }};
  const auto group = Group::single(support::device());
  Loader plain(crops, {.seed = 2, .batch = 6}, group);
  const auto expected = read_epoch(plain);
  const auto state_before = generator_state();
  for (const int workers : {0, 1, 3}) {
    Loader loader(crops, {.seed = 2, .batch = 6, .micro_batch = workers + 1, .loader = {.workers = workers}},
                  group);
    CHECK(read_epoch(loader) == expected);
    CHECK((*(*loader.begin()).begin()).device() == group.device());
  }
  CHECK(generator_state() == state_before);
}

TEST_CASE("the loop's autocast and gradient modes do not reach a dataset", "[data]") {
  Made dataset{1, [](std::int64_t, at::Generator&) { return at::mm(at::ones({2, 2}), at::ones({2, 2})); }};
  const c10::InferenceMode inference;
  at::autocast::set_autocast_enabled(at::kCPU, true);
  const auto batch = first_batch(dataset, 1);
  at::autocast::set_autocast_enabled(at::kCPU, false);
  CHECK(batch.scalar_type() == at::kFloat);
  CHECK_FALSE(batch.is_inference());
}

TEST_CASE("the position saved is what the loop consumed, not what was read ahead", "[data]") {
  std::atomic<std::int64_t> reads = 0;
  Made dataset{30, [&](std::int64_t index, at::Generator&) { return ++reads, index; }};
  const BatchOptions options{.batch = 2, .loader = {.workers = 2, .shuffle = false}};
  Loader loader(dataset, options);
  int taken = 0;
  for (auto& step : loader) {
    step.begin();
    if (++taken == 3) break;
  }
  const auto deadline = std::chrono::steady_clock::now() + std::chrono::seconds(60);
  while (reads < 14 && std::chrono::steady_clock::now() < deadline) std::this_thread::yield();
  CHECK(reads == 14);

  Loader resumed(dataset, options);
  resumed.restore(loader.state());
  CHECK(read_epoch(resumed) == between(6, 30));
  CHECK(read_epoch(loader) == between(6, 30));
  Loader reseeded(dataset, {.seed = 9});
  CHECK_THROWS_MATCHES(reseeded.restore(loader.state()), OptionError, Says({"seed: 0", "seed: 9"}));
}

TEST_CASE("a micro-batch may be asked for again, late or never", "[data]") {
  struct Noisy : Counting {
    std::int64_t prepare(std::int64_t item, at::Generator& generator) const { return item ^ draw(generator); }
  } stream{{0, 1000}};
  Made dataset{1000, [](std::int64_t index, at::Generator& generator) { return index ^ draw(generator); }};
  const BatchOptions options{
      .batch = 6, .micro_batch = 2, .loader = {.workers = GENERATE(0, 2), .shuffle = false}};
  lockstep::detail::Feed expected(lockstep::detail::any_source(dataset), Group::single(), options);
  lockstep::detail::Feed feed(lockstep::detail::any_source(stream), Group::single(), options);
  const auto batch_of = [](lockstep::detail::Feed& source, std::int64_t k) {
    source.load(k);
    return source.loaded<at::Tensor>();
  };
  expected.start({});
  feed.start({});
  for (const auto& asked : std::vector<Numbers>{{0, 1, 2, 0, 1, 2}, {}, {1}, {2, 0}, {0, 0, 1, 2}}) {
    REQUIRE(feed.next()->plan == expected.next()->plan);
    const std::map<std::int64_t, at::Tensor> batches{
        {0, batch_of(expected, 0)}, {1, batch_of(expected, 1)}, {2, batch_of(expected, 2)}};
    for (const auto k : asked) CHECK(batch_of(feed, k).equal(batches.at(k)));
  }
  CHECK_THROWS_AS(batch_of(feed, 3), UsageError);
}

struct Corrupt : std::runtime_error {
  int code = 7;
  Corrupt() : std::runtime_error("corrupt image") {}
};

TEST_CASE("a worker's exception reaches the loop as itself, with the sample's index", "[data]") {
  const int workers = GENERATE(0, 3);
  const auto read_all = [&](auto dataset) {
    Loader loader(dataset, {.batch = 4, .loader = {.workers = workers}});
    read_epoch(loader);
  };
  const auto failing = [](auto fail) {
    return Made{20,
                [fail](std::int64_t index, at::Generator&) { return index == 13 ? (fail(), index) : index; }};
  };
  CHECK_THROWS_MATCHES(read_all(failing([] { throw Corrupt(); })), Corrupt,
                       Says({"corrupt image", "sample 13"}));
  CHECK_THROWS_MATCHES(read_all(failing([] { at::ones(2).add(at::ones(3)); })), c10::Error,
                       Says({"must match", "sample 13"}));
  CHECK_THROWS_AS(read_all(failing([] { throw 5; })), int);

  struct Batched {
    std::int64_t size() const { return 20; }
    at::Tensor get_batch(std::span<const std::int64_t> indices) const {
      return std::ranges::count(indices, 13) > 0 ? throw std::out_of_range("no row") : at::zeros(1);
    }
  };
  CHECK_THROWS_MATCHES(read_all(Batched()), std::out_of_range, Says({"no row", "sample 13"}));
  CHECK_THROWS_MATCHES(first_batch(std::vector{at::ones(2), at::ones(3)}, 2), OptionError,
                       Says({"[2] and [3]", "pad_sequences", "samples 0, 1"}));
}

TEST_CASE("LibTorch's datasets work as they are, mapped or not", "[data]") {
  struct Squares : torch::data::Dataset<Squares> {
    torch::data::Example<> get(std::size_t index) override {
      const auto number = torch::tensor(static_cast<std::int64_t>(index));
      return {number, number * number};
    }
    std::optional<std::size_t> size() const override { return 4; }
  };
  CHECK(numbers_of(first_batch(Squares(), 3).target) == Numbers{0, 1, 4});
  const auto stacked = Squares().map(torch::data::transforms::Stack<>());
  CHECK(numbers_of(first_batch(stacked, 3).target) == Numbers{0, 1, 4});
  CHECK(numbers_of(first_batch(hold_out(stacked, 2).second, 2).target) == Numbers{4, 9});
  CHECK(numbers_of(first_batch(torch::data::datasets::TensorDataset(at::arange(5)), 2).data) ==
        Numbers{0, 1});
}

/// Each step of two epochs as [size, left unused, this rank's items], with a new loader after `resume_at`.
Json steps_of(const Counting& stream, const BatchOptions& options, const Group& group,
              std::size_t resume_at) {
  auto steps = Json::array();
  std::optional<Loader<Counting>::State> state;
  while (!state || state->progress.epoch < 2) {
    auto fresh = stream;
    Loader loader(fresh, options, group);
    if (state) loader.restore(*state);
    for (bool stopped = false; !stopped && loader.state().progress.epoch < 2;) {
      for (auto& step : loader) {
        Numbers items;
        for (auto& batch : step) std::ranges::copy(numbers_of(batch), std::back_inserter(items));
        steps.push_back(Json::array({step.size(), step.left_unused(), items}));
        stopped = steps.size() == resume_at;
        if (stopped) break;
      }
    }
    state = loader.state();
  }
  return steps;
}

const support::RankProgram streams("data streams", [](Group& group, const Json&) {
  const Counting uneven = group.is_main() ? Counting{0, 10, true} : Counting{100, 106, true};
  Json results;
  const auto record = [&](const std::string& name, const Counting& stream, LoaderOptions loader) {
    results[name] = steps_of(stream, {.batch = 4, .micro_batch = 2, .loader = loader}, group, 0);
    loader.workers = 3;
    for (const std::size_t resume_at : {0U, 2U, 3U, 4U, 7U}) {
      results["variants"][name].push_back(
          steps_of(stream, {.batch = 4, .micro_batch = 2, .loader = loader}, group, resume_at));
    }
  };
  record("whole", {0, 12}, {});
  record("stop", uneven, {.imbalance = Imbalance::stop_early});
  record("drain", uneven, {.imbalance = Imbalance::drain});
  record("shuffled", uneven, {.shuffle_buffer = 3});
  return results;
});

TEST_CASE("ranks share a stream without repeats, and uneven streams of their own end together", "[data]") {
  const auto ranks = streams.run(2);
  const auto two_epochs = [](const std::string& steps) {
    return Json::parse("[" + steps + "," + steps + "]");
  };
  CHECK(ranks[0]["whole"] == two_epochs("[4,0,[0,1]], [4,0,[4,5]], [4,0,[8,9]]"));
  CHECK(ranks[1]["whole"] == two_epochs("[4,0,[2,3]], [4,0,[6,7]], [4,0,[10,11]]"));
  CHECK(ranks[0]["stop"] == two_epochs("[4,0,[0,1]], [4,0,[2,3]], [4,4,[4,5]]"));
  CHECK(ranks[1]["stop"] == two_epochs("[4,0,[100,101]], [4,0,[102,103]], [4,4,[104,105]]"));
  CHECK(ranks[0]["drain"] == two_epochs("[4,0,[0,1]], [4,0,[2,3]], [4,0,[4,5]], [2,0,[6,7]], [2,0,[8,9]]"));
  CHECK(ranks[1]["drain"] ==
        two_epochs("[4,0,[100,101]], [4,0,[102,103]], [4,0,[104,105]], [2,0,[]], [2,0,[]]"));
  for (const auto& rank : ranks) {
    for (const auto& [name, variants] : rank["variants"].items()) {
      for (const auto& variant : variants) CHECK(variant == rank[name]);
    }
  }
}

TEST_CASE("a loader refuses sources and options that cannot work", "[data]") {
  const InMemory dataset(at::arange(4));
  CHECK_THROWS_MATCHES(Loader(dataset, {.loader = {.workers = -1}}), OptionError, Says({"workers is -1"}));
  CHECK_THROWS_MATCHES(Loader(dataset, {.loader = {.prefetch = 0}}), OptionError, Says({"prefetch is 0"}));
  CHECK_THROWS_MATCHES(Loader(dataset, {.loader = {.reading = Reading::per_rank}}), OptionError,
                       Says({"shards()"}));
  CHECK_THROWS_MATCHES(first_batch(Numbers(), 1), OptionError, Says({"0 samples"}));
}

}  // namespace loader_test
