#include <lockstep/plan/sampler.hpp>

#include <catch2/catch_test_macros.hpp>

#include <numeric>
#include <set>

#include "support/errors.hpp"

namespace sampler_test {
using namespace lockstep;
using support::Says;
using Indices = std::vector<std::int64_t>;

Indices rest_of_epoch(DistributedSampler& sampler) {
  Indices indices;
  for (const auto index : sampler) indices.push_back(index);
  return indices;
}

SamplerOptions random_options(std::mt19937& random) {
  const auto up_to = [&](unsigned most) { return static_cast<int>(1 + random() % most); };
  return {.size = up_to(up_to(4) == 1 ? 700 : 20),
          .layout = {0, up_to(6)},
          .seed = random(),
          .shuffle = up_to(4) > 1,
          .remainder = static_cast<Remainder>(up_to(3) - 1),
          .order = static_cast<Order>(up_to(2) - 1),
          .batch_size = up_to(7),
          .sharding = static_cast<Sharding>(up_to(3) - 1),
          .devices = up_to(2)};
}

TEST_CASE("ranks take one global order between them, in equal steps", "[plan]") {
  std::mt19937 random(2);
  for (int trial = 0; trial < 500; ++trial) {
    CAPTURE(trial);
    auto options = random_options(random);
    DistributedSampler alone(
        {.size = options.size, .seed = options.seed, .shuffle = options.shuffle, .order = options.order});
    const auto order = rest_of_epoch(alone);
    REQUIRE(std::ssize(std::set(order.begin(), order.end())) == options.size);

    std::multiset<std::int64_t> positions;
    std::set<std::int64_t> step_counts;
    for (auto& rank = options.layout.rank; rank < options.layout.world_size; ++rank) {
      DistributedSampler sampler(options);
      Indices indices;
      std::int64_t steps = 0;
      std::int64_t padding = 0;
      for (; const auto batch = sampler.next_batch(); ++steps) {
        for (std::size_t i = 0; i < batch->items.size(); ++i) {
          if (batch->items[i] != order[batch->position(i) % options.size]) FAIL("another order");
          if (i + batch->padding < batch->items.size()) positions.insert(batch->position(i));
          indices.push_back(batch->items[i]);
        }
        padding += batch->padding;
      }
      REQUIRE(steps == sampler.batches());
      REQUIRE(std::ssize(indices) == sampler.size());
      REQUIRE(padding == sampler.padding());
      sampler.set_epoch(0);
      REQUIRE(rest_of_epoch(sampler) == indices);
      step_counts.insert(steps);
    }
    Indices each_once(options.remainder == Remainder::drop ? positions.size() : order.size());
    std::iota(each_once.begin(), each_once.end(), 0);
    REQUIRE(Indices(positions.begin(), positions.end()) == each_once);
    if (options.remainder != Remainder::uneven) REQUIRE(step_counts.size() == 1);
  }
}

TEST_CASE("a sampler restored at any index goes on the same way", "[plan]") {
  std::mt19937 random(3);
  for (int trial = 0; trial < 200; ++trial) {
    auto options = random_options(random);
    options.size = 1 + options.size % 40;
    options.layout.rank = trial % options.layout.world_size;
    DistributedSampler sampler(options);
    sampler.set_epoch(2);
    Indices indices;
    std::vector<DistributedSampler::State> states;
    for (const auto index : sampler) {
      indices.push_back(index);
      states.push_back(sampler.state());
    }
    for (const auto& state : states) {
      DistributedSampler resumed(options);
      resumed.restore(state);
      resumed.set_epoch(2);
      indices.erase(indices.begin());
      REQUIRE(rest_of_epoch(resumed) == indices);
      REQUIRE(resumed.state() == sampler.state());
    }
  }
}

TEST_CASE("a sampler resumes on another layout, at the same position", "[plan]") {
  DistributedSampler before({.size = 48, .layout = {3, 4}, .seed = 9, .batch_size = 3});
  before.set_epoch(5);
  before.next_batch();
  before.next_batch();
  DistributedSampler after({.size = 48, .layout = {1, 6}, .seed = 9, .batch_size = 2});
  after.restore(before.state());
  const Permutation order(48, derive_seed(9, Purpose::shuffle, 5));
  CHECK(after.next_batch()->items == Indices{order.at(25), order.at(31)});
  CHECK(after.next_batch(1)->position(0) == 5 * 48 + 37);
}

TEST_CASE("each epoch has a new order with no call from the user", "[plan]") {
  DistributedSampler sampler({.size = 32, .batch_size = 5});
  std::set<Indices> orders;
  for (int epoch = 0; epoch < 3; ++epoch) {
    Indices order;
    while (const auto batch = sampler.next_batch())
      order.insert(order.end(), batch->items.begin(), batch->items.end());
    CHECK(order.size() == 32);
    orders.insert(order);
  }
  CHECK(orders.size() == 3);
}

TEST_CASE("a sampler starts and resumes at once however large the dataset", "[plan]") {
  for (const auto size : {std::int64_t{1'000'000'000}, std::int64_t{1} << 62}) {
    DistributedSampler sampler(
        {.size = size, .layout = {7, 8}, .remainder = Remainder::pad, .batch_size = 32});
    CHECK(sampler.size() == size / 8);
    CHECK(sampler.next_batch()->items.size() == 32);
    auto state = sampler.state();
    state.epoch = 9;
    state.position = size - 11;
    sampler.restore(state);
    CHECK(sampler.next_batch()->padding == 1);
    CHECK(!sampler.next_batch());
  }
}

TEST_CASE("ranks that share a model get the same indices", "[plan]") {
  const auto batch = [](const Layout& layout) {
    return DistributedSampler(
               {.size = 99, .layout = layout, .batch_size = 8, .sharding = Sharding::split_batches})
        .next_batch()
        ->items;
  };
  const auto join = [](Indices left, const Indices& right) {
    left.insert(left.end(), right.begin(), right.end());
    return left;
  };
  CHECK(batch({0, 4, 2}) == batch({1, 4, 2}));
  CHECK(batch({2, 4, 2}) == batch({3, 4, 2}));
  CHECK(batch({0, 4, 2}) == join(batch({0, 4}), batch({1, 4})));
  CHECK(batch({3, 4, 2}) == join(batch({2, 4}), batch({3, 4})));
}

TEST_CASE("a sampler refuses options and states that cannot work", "[plan]") {
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 0}), OptionError,
                       Says({"DistributedSampler", "size is 0"}));
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 9, .layout = {2, 2}}), OptionError, Says({"rank is 2"}));
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 9, .batch_size = 0}), OptionError,
                       Says({"batch_size is 0"}));
  CHECK_THROWS_AS(DistributedSampler({.size = std::int64_t{1} << 40, .order = Order::pytorch}), OptionError);
  DistributedSampler sampler({.size = 9, .seed = 1, .batch_size = 4, .sharding = Sharding::batches});
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 9, .seed = 2}).restore(sampler.state()), OptionError,
                       Says({"seed 1", "seed 2"}));
  CHECK_THROWS_AS(sampler.set_epoch(-1), OptionError);
  sampler.begin();
  CHECK_THROWS_AS(sampler.next_batch(), UsageError);
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 9, .seed = 1}).restore(sampler.state()), OptionError,
                       Says({"between batches"}));
}

TEST_CASE("a sampler of many files gives each sample once, in one order on any layout", "[plan]") {
  const Shards files({100, 3, 0, 83, 17}, {.block_size = 8, .blocks = 3});
  DistributedSampler alone({.seed = 4, .shards = files});
  const auto order = rest_of_epoch(alone);
  CHECK(std::set(order.begin(), order.end()).size() == 203);
  for (int rank = 0; rank < 4; ++rank) {
    DistributedSampler sampler({.layout = {rank, 4}, .seed = 4, .shards = files});
    const auto own = rest_of_epoch(sampler);
    REQUIRE(own.size() == (rank < 3 ? 51 : 50));
    for (std::size_t i = 0; i < own.size(); ++i) REQUIRE(own[i] == order[4 * i + rank]);
  }
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 9, .shards = files}), OptionError,
                       Says({"size is 9", "203"}));
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 203, .seed = 4}).restore(alone.state()), OptionError,
                       Says({"shards"}));
}

TEST_CASE("with a micro_batch, replicas take whole ones, and an idle replica still gets each step",
          "[plan]") {
  const auto sizes_of = [](int rank) {
    DistributedSampler sampler({.size = 23,
                                .layout = {rank, 3},
                                .remainder = Remainder::uneven,
                                .batch_size = 10,
                                .sharding = Sharding::split_batches,
                                .micro_batch = 4});
    Indices sizes;
    while (const auto batch = sampler.next_batch()) sizes.push_back(std::ssize(batch->items));
    CHECK(sampler.batches() == 3);
    CHECK(sampler.size() == sizes[0] + sizes[1] + sizes[2]);
    CHECK_THROWS_MATCHES(sampler.begin(), UsageError, Says({"next_batch()"}));
    return sizes;
  };
  CHECK(sizes_of(0) == Indices{4, 4, 0});
  CHECK(sizes_of(1) == Indices{4, 4, 0});
  CHECK(sizes_of(2) == Indices{2, 2, 3});
  CHECK_THROWS_MATCHES(DistributedSampler({.size = 9, .micro_batch = 4}), OptionError,
                       Says({"micro_batch is 4", "split_batches"}));
}

TEST_CASE("a sampler of many files, in whole micro-batches", "[plan]") {
  DistributedSampler sampler({.layout = {.rank = 1, .world_size = 2},
                              .batch_size = 12,
                              .sharding = Sharding::split_batches,
                              .shards = Shards({1000, 3, 417}),
                              .micro_batch = 4});
  CHECK(sampler.options().size == 1420);
  CHECK(sampler.next_batch()->items.size() == 8);
  const StepSize step = sampler.last_step();
  CHECK(step.samples == 12);
  CHECK(step.micro_batches == 3);
  CHECK_THROWS_AS(DistributedSampler({.size = 9, .max_ranks = 4}), OptionError);
}

}  // namespace sampler_test
