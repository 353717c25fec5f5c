#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>

#include <limits>
#include <set>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace units_test {
using namespace lockstep;
using support::Says;

TEST_CASE("an amount prints as it is written", "[core]") {
  CHECK(to_string(tokens(5)) == "tokens(5)");
  CHECK(to_string(fraction(0.25)) == "fraction(0.25)");
}

TEST_CASE("each helper makes an amount of its unit", "[core]") {
  CHECK(lockstep::steps(1) == lockstep::Amount{.unit = Unit::steps, .count = 1, .fraction = 0});
  CHECK(lockstep::updates(1).unit == Unit::updates);
  CHECK(lockstep::samples(1).unit == Unit::samples);
  CHECK(lockstep::tokens(1).unit == Unit::tokens);
  CHECK(lockstep::epochs(1).unit == Unit::epochs);
  CHECK(lockstep::fraction(0.5).unit == Unit::fraction);
  CHECK(lockstep::to_string(lockstep::epochs(2)) == "epochs(2)");
}

}  // namespace units_test
