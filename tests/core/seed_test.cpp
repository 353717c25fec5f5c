#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>

#include <limits>
#include <set>

#include "support/errors.hpp"

namespace seed_test {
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

TEST_CASE("the keys that stored runs depend on never change", "[core]") {
  std::uint64_t all = 0;
  for (const auto purpose : {Purpose::shuffle, Purpose::sample, Purpose::step, Purpose::micro_batch,
                             Purpose::evaluation, Purpose::user}) {
    all = lockstep::derive_seed(all, purpose, 7, 8);
  }
  CHECK(all == 0x15433fdb6eb45461);
  CHECK(static_cast<int>(Purpose::part) == 7);
  CHECK(static_cast<int>(Purpose::draw) == 8);
}

}  // namespace seed_test
