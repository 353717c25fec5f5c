#include <deque>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/data/detail/block_cache.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <atomic>
#include <thread>

#include "support/errors.hpp"

namespace block_cache_test {
using namespace lockstep;

TEST_CASE("threads that share a block cache load a block once, and keep few alive", "[data][threads]") {
  const Shards shards({100, 0, 7, 60}, {.block_size = 10, .blocks = 2});
  detail::BlockCache<std::shared_ptr<std::int64_t>> cache(8, 1000);
  std::atomic<int> loads = 0;
  std::atomic<int> alive = 0;
  std::atomic<int> wrong = 0;
  const auto load = [&](std::int64_t shard, detail::Range rows) {
    ++loads;
    ++alive;
    return std::shared_ptr<std::int64_t>(new std::int64_t(shards.start(shard) + rows.begin),
                                         [&](const auto* first) {
                                           --alive;
                                           delete first;
                                         });
  };
  const auto read_on_threads = [&](std::int64_t end) {
    std::vector<std::jthread> threads(4);
    for (auto& thread : threads) {
      thread = std::jthread([&] {
        for (std::int64_t index = 0; index < end; ++index) {
          const auto found = cache.find(shards, index, load);
          if (**found.block + found.row != index) ++wrong;
        }
      });
    }
  };
  read_on_threads(40);
  CHECK(loads == 4);
  read_on_threads(shards.total());
  CHECK(alive == 4);
  CHECK(wrong == 0);
}

TEST_CASE("the caches of many readers keep within one bound, and each gets its share", "[data]") {
  const Shards shards({1000}, {.block_size = 1, .blocks = 1000});
  const auto block = std::make_shared<int>();
  std::deque<detail::BlockCache<std::shared_ptr<int>>> caches;
  int loads = 0;
  const auto read = [&](auto& cache, std::int64_t count) {
    for (std::int64_t index = 0; index < count; ++index)
      cache.find(shards, index, [&](auto&&...) { return ++loads, block; });
  };
  for (int reader = 0; reader < 100; ++reader) read(caches.emplace_back(10, 5000), 30);
  CHECK(block.use_count() - 1 == 500);
  read(caches.emplace_back(10, 5000), 3);
  loads = 0;
  read(caches.back(), 3);
  CHECK(loads == 0);
}

}  // namespace block_cache_test
