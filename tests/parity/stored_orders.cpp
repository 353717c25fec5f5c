// release/format1/orders.json is what the first release gave on two ranks. These kinds need no LibTorch, so
// they are also run on other processors.
#include <lockstep/plan/iterable_shard.hpp>
#include <lockstep/plan/sampler.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <nlohmann/json.hpp>

#include <fstream>
#include <string>
#include <vector>

#include "support/process.hpp"

namespace stored_orders_test {
using namespace lockstep;

/// A line for each batch of two epochs: its items at their positions.
nlohmann::json lines_of(auto&& component) {
  nlohmann::json lines;
  while (component.epoch() < 2) {
    const auto batch = component.next_batch();
    if (!batch) continue;
    std::string line;
    for (std::size_t i = 0; i < batch->items.size(); ++i)
      line += fmt::format("{}@{} ", batch->items[i], batch->position(i));
    lines.push_back(line);
  }
  return lines;
}

TEST_CASE("the sampler and the shard give the orders that they gave in format 1", "[release]") {
  const int rank = GENERATE(0, 1);
  const Layout layout{.rank = rank, .world_size = 2};
  const auto stored =
      nlohmann::json::parse(std::ifstream(support::source_path("tests/release/format1/orders.json")))
          .at(rank);
  const auto sampler = [&](Order order, Sharding sharding) {
    return lines_of(DistributedSampler({.size = 71,
                                        .layout = layout,
                                        .seed = 9,
                                        .remainder = Remainder::pad,
                                        .order = order,
                                        .batch_size = 12,
                                        .sharding = sharding}));
  };
  const auto shard = [&](bool already_sharded) {
    return lines_of(
        IterableDatasetShard(std::vector{0, 1, 2, 3, 4, 5, 6},
                             {.batch_size = 2, .layout = layout, .already_sharded = already_sharded}));
  };
  CHECK(sampler(Order::keyed, Sharding::strided) == stored.at("sampler"));
  CHECK(sampler(Order::keyed, Sharding::batches) == stored.at("sampler, batches"));
  CHECK(sampler(Order::pytorch, Sharding::split_batches) == stored.at("sampler, PyTorch's order"));
  CHECK(shard(false) == stored.at("shard"));
  CHECK(shard(true) == stored.at("shard, already sharded"));
}

}  // namespace stored_orders_test
