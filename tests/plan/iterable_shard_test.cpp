#include <lockstep/plan/iterable_shard.hpp>
#include <lockstep/plan/sampler.hpp>

#include <catch2/catch_template_test_macros.hpp>

#include <list>
#include <memory>
#include <random>

#include "support/errors.hpp"

namespace iterable_shard_test {
using namespace lockstep;
using support::Says;
using Items = std::vector<std::int64_t>;

struct OnePass {
  std::int64_t count = 0;
  std::int64_t at = 0;
  std::int64_t decoded = 0;

  std::optional<std::int64_t> next() {
    if (at == count) return std::nullopt;
    ++decoded;
    return at++;
  }
};

struct SizedOnePass : OnePass {
  std::int64_t size() const { return count; }
  void skip(std::int64_t items) { at += items; }
};

struct Seekable : OnePass {
  std::int64_t skip(std::int64_t items) {
    items = std::min(items, count - at);
    at += items;
    return items;
  }
  void reset() { at = 0; }
};

template <class Container>
struct Filled : Container {
  explicit Filled(const OnePass& source) {
    for (std::int64_t item = 0; item < source.count; ++item) this->push_back(item);
  }
};

std::vector<Items> rest_of_epoch(auto&& dealer) {
  std::vector<Items> batches;
  while (const auto batch = dealer.next_batch()) {
    batches.push_back(batch->items);
    batches.back().push_back(-batch->padding);
  }
  return batches;
}

TEMPLATE_TEST_CASE("a stream gives the batches of an indexed dataset, and resumes at any of them", "[plan]",
                   OnePass, SizedOnePass, Seekable, Filled<Items>, Filled<std::list<std::int64_t>>) {
  std::mt19937 random(4);
  const auto up_to = [&](unsigned most) { return static_cast<int>(1 + random() % most); };
  for (int trial = 0; trial < 300; ++trial) {
    CAPTURE(trial);
    const OnePass numbers{up_to(40)};
    const auto world = up_to(5);
    const ShardOptions options{up_to(6), {trial % world, world}, up_to(2) == 1, up_to(2) == 1, up_to(2)};
    auto expected = rest_of_epoch(
        DistributedSampler({.size = numbers.count,
                            .layout = options.layout,
                            .shuffle = false,
                            .remainder = options.drop_last ? Remainder::drop : Remainder::pad,
                            .batch_size = options.batch_size,
                            .sharding = options.split_batches ? Sharding::split_batches : Sharding::batches,
                            .devices = options.devices}));
    IterableDatasetShard shard(TestType{numbers}, options);
    for (;; expected.erase(expected.begin())) {
      IterableDatasetShard resumed(TestType{numbers}, options);
      resumed.restore(shard.state());
      REQUIRE(rest_of_epoch(resumed) == expected);
      if (!shard.next_batch()) break;
    }
    REQUIRE(expected.empty());
  }
}

TEST_CASE("a source that can skip decodes only its own rank's items", "[plan]") {
  Seekable source{{103}};
  IterableDatasetShard shard(source, {.batch_size = 5, .layout = {2, 4}});
  CHECK(rest_of_epoch(shard).size() == 6);
  CHECK(source.decoded == 30);

  Seekable endless{{std::int64_t{1} << 60}};
  IterableDatasetShard resumed(endless, {.batch_size = 2});
  resumed.restore({.position = 1'000'000'000'000});
  CHECK(resumed.next_batch()->items[0] == 1'000'000'000'000);
  CHECK(endless.decoded == 2);
}

TEST_CASE("a source that is already sharded is not sharded again", "[plan]") {
  Items seen;
  for (int rank = 0; rank < 2; ++rank) {
    DistributedSampler half({.size = 16, .layout = {rank, 2}, .shuffle = false});
    for (const auto& batch : IterableDatasetShard(half, {.batch_size = 4, .layout = {rank, 2}})) {
      seen.insert(seen.end(), batch.items.begin(), batch.items.end());
      CHECK(batch.position(3) == batch.items[3]);
    }
  }
  CHECK(seen == Items{0, 2, 4, 6, 8, 10, 12, 14, 1, 3, 5, 7, 9, 11, 13, 15});

  IterableDatasetShard own(
      OnePass{9}, {.batch_size = 2, .layout = {1, 2}, .already_sharded = true, .max_steps_per_epoch = 2});
  CHECK(rest_of_epoch(own) == std::vector<Items>{{0, 1, 0}, {2, 3, 0}});
  IterableDatasetShard elsewhere(OnePass{9}, {.layout = {1, 3}, .already_sharded = true});
  CHECK_THROWS_MATCHES(elsewhere.restore(own.state()), OptionError, Says({"among 2", "among 3"}));
}

TEST_CASE("model-parallel peers get the same batch, and each device its own size", "[plan]") {
  const auto first = [](const Layout& layout) {
    return *IterableDatasetShard(OnePass{99}, {.batch_size = 2, .layout = layout, .devices = 2}).next_batch();
  };
  CHECK(first({0, 4, 2}).items == first({1, 4, 2}).items);
  auto batch = first({3, 4, 2});
  CHECK(batch.items == Items{4, 5, 6, 7});
  CHECK(batch.for_device(1).size() == 2);
  CHECK(batch.for_device(1)[0] == 6);
  CHECK(first({2, 4, 2, 1}).items == Items{0, 1, 2, 3});
}

struct Boxes {
  Seekable numbers;

  std::optional<std::unique_ptr<std::int64_t>> next() {
    const auto number = numbers.next();
    return number ? std::optional(std::make_unique<std::int64_t>(*number)) : std::nullopt;
  }
  void reset() { numbers.reset(); }
};

TEST_CASE("a shard that owns its source can be moved in the middle of an epoch", "[plan]") {
  IterableDatasetShard shard(std::array{1, 2, 3, 4}, {.batch_size = 2});
  STATIC_CHECK(!std::is_copy_constructible_v<decltype(shard)>);
  shard.next_batch();
  auto moved = std::move(shard);
  shard = IterableDatasetShard(std::array{0, 0, 0, 0}, {.batch_size = 2});
  CHECK(moved.next_batch()->items == std::vector{3, 4});
}

TEST_CASE("move-only items are padded by reading again, or else left short", "[plan]") {
  auto padded = IterableDatasetShard(Boxes{{{3}}}, {.batch_size = 2, .layout = {1, 2}}).next_batch();
  CHECK(*padded->items[0] == 2);
  CHECK(*padded->items[1] == 0);
  CHECK(padded->padding == 1);

  std::vector<std::unique_ptr<int>> boxes;
  boxes.push_back(std::make_unique<int>(7));
  IterableDatasetShard shard(std::move(boxes), {.batch_size = 2});
  const auto left_short = shard.next_batch();
  CHECK(left_short->items.size() == 1);
  CHECK(*left_short->items[0] == 7);
  CHECK(left_short->padding == 0);
}

TEST_CASE("a stream's epochs follow each other, if it can restart", "[plan]") {
  IterableDatasetShard shard(Seekable{{5}}, {.batch_size = 2});
  const auto first = rest_of_epoch(shard);
  CHECK(rest_of_epoch(shard) == first);
  CHECK(shard.epoch() == 2);
  CHECK(shard.next_batch(3)->position(2) == (std::int64_t{2} << 40) + 2);
  CHECK(rest_of_epoch(IterableDatasetShard(Items{}, {})).empty());

  IterableDatasetShard once(OnePass{5}, {.batch_size = 2});
  rest_of_epoch(once);
  CHECK_THROWS_MATCHES(once.next_batch(), UsageError, Says({"epoch 1", "reset()"}));
  shard.restore({.position = 6});
  CHECK_THROWS_MATCHES(shard.next_batch(), OptionError, Says({"item 6", "only 5"}));
}

}  // namespace iterable_shard_test
