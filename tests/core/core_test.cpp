#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>

#include <limits>
#include <set>

#include "support/errors.hpp"

namespace core_test {
using namespace lockstep;
using support::Says;

TEST_CASE("seeds are mixed, so no two pieces of work share one", "[core]") {
  std::set<std::uint64_t> seeds;
  for (const std::uint64_t seed : {0ULL, 1ULL, 2ULL, 1ULL << 32, 1ULL << 63}) {
    for (const auto purpose : {Purpose::shuffle, Purpose::sample}) {
      for (int first = 0; first < 10; ++first) {
        for (int second = 0; second < 10; ++second) seeds.insert(derive_seed(seed, purpose, first, second));
      }
    }
  }
  CHECK(seeds.size() == 1000);
}

TEST_CASE("shares cover the items once, however many there are", "[core]") {
  for (const std::int64_t count :
       {std::int64_t{0}, std::int64_t{8}, std::numeric_limits<std::int64_t>::max()}) {
    for (int parts = 1; parts <= 9; ++parts) {
      std::int64_t next = 0;
      for (int part = 0; part < parts; ++part) {
        const auto share = detail::share_of(count, part, parts);
        CHECK(share.begin == next);
        CHECK(share.size() - count / parts <= 1);
        next = share.end;
      }
      CHECK(next == count);
    }
  }
}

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

TEST_CASE("an amount prints as it is written", "[core]") {
  CHECK(to_string(tokens(5)) == "tokens(5)");
  CHECK(to_string(fraction(0.25)) == "fraction(0.25)");
}

}  // namespace core_test
