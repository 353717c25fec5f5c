#include <lockstep/plan/describe.hpp>
#include <lockstep/plan/detail/schedule_clock.hpp>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>

#include <algorithm>

#include "support/errors.hpp"

namespace describe_test {
using namespace lockstep;
using Catch::Approx;
using detail::ScheduleClock;
using support::Says;
using Rates = std::vector<double>;

TEST_CASE("a run's description gives its stages, epochs and rates", "[plan]") {
  const auto text =
      describe_run({.plan = {.dataset_size = 100, .batch = BatchSchedule::parse("0:4 16:16 1M:32")},
                    .length = steps(20),
                    .micro_batch = 2,
                    .world_size = 3,
                    .schedule = linear({.warmup = samples(32)}),
                    .lr = 0.5});
  CHECK_THAT(text, Says({"20 steps, 248 samples", "2 whole and 3 steps more", "peaks at 0.5 after 5 updates",
                         "5-20", "2-3\n", "before the batch reaches 32", "Learning rate", "####"}));
  CHECK_THAT(describe_run({.length = steps(1'000'000'000'000)}), Says({"1000000000000 steps"}));
  CHECK_THROWS_MATCHES(describe_run({}), OptionError, Says({"epochs(1)", "dataset_size"}));
}

}  // namespace describe_test
