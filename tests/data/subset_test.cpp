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

namespace subset_test {
using namespace lockstep;
using namespace support;

TEST_CASE("held-out samples are never trained on", "[data]") {
  auto [training, validation] = hold_out(InMemory(at::arange(10)), 3);
  Loader loader(training, {.batch = 4});
  CHECK(std::ranges::is_permutation(read_epoch(loader), between(0, 7)));
  CHECK(numbers_of(first_batch(validation, 5)) == between(7, 10));
  CHECK_THROWS_MATCHES(hold_out(InMemory(at::arange(10)), 10), OptionError, Says({"count is 10"}));
  CHECK_THROWS_MATCHES(InMemory(std::pair(at::ones(2), at::ones(3))), OptionError, Says({"2 and 3 rows"}));
}

}  // namespace subset_test
