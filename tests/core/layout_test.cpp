#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>

#include <limits>
#include <set>

#include "support/errors.hpp"

namespace layout_test {
using namespace lockstep;
using support::Says;

TEST_CASE("ranks map to replicas in either order", "[core]") {
  std::vector<int> consecutive;
  std::vector<int> strided;
  for (int rank = 0; rank < 8; ++rank) {
    consecutive.push_back(Layout{.rank = rank, .world_size = 8, .ranks_per_replica = 4}.replica());
    strided.push_back(
        Layout{.rank = rank, .world_size = 8, .ranks_per_replica = 4, .replica_stride = 2}.replica());
  }
  CHECK(consecutive == std::vector{0, 0, 0, 0, 1, 1, 1, 1});
  CHECK(strided == std::vector{0, 0, 1, 1, 0, 0, 1, 1});
}

TEST_CASE("an impossible layout is refused with the fix", "[core]") {
  CHECK_THROWS_MATCHES(detail::validate({.rank = 4, .world_size = 4}, "Sampler"), OptionError,
                       Says({"Sampler", "rank is 4", "0 to 3"}));
  CHECK_THROWS_MATCHES(detail::validate({.world_size = 4, .ranks_per_replica = 3}, "Sampler"), OptionError,
                       Says({"ranks_per_replica is 3", "divisor"}));
}

TEST_CASE("consecutive ranks make a replica by default", "[core]") {
  const lockstep::Layout layout{.rank = 3, .world_size = 4, .ranks_per_replica = 2, .replica_stride = 0};
  CHECK(layout.replicas() == 2);
  CHECK(layout.replica() == 1);
}

}  // namespace layout_test
