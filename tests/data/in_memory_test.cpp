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

namespace in_memory_test {
using namespace lockstep;
using namespace support;

TEST_CASE("rows in memory are fetched whatever their tensor's strides", "[data]") {
  const auto table = at::arange(12).view({3, 4});
  for (const auto& tensor : {table, table.t(), table.slice(0, 1), table.slice(1, 0, 0)}) {
    CHECK(
        InMemory(tensor).get_batch(Numbers{1, 0, 1}).equal(tensor.index_select(0, torch::tensor({1, 0, 1}))));
  }
  CHECK_THROWS_MATCHES(InMemory(table).get_batch(Numbers{3}), OptionError, Says({"index is 3"}));
}

}  // namespace in_memory_test
