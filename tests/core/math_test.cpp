#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>

#include <limits>
#include <set>

#include "support/errors.hpp"

namespace math_test {
using namespace lockstep;
using support::Says;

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

}  // namespace math_test
