#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/rampup.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <catch2/catch_test_macros.hpp>

#include <random>
#include <vector>

#include "support/errors.hpp"

namespace batch_schedule_test {
using namespace lockstep;
using support::Says;
using Sizes = std::vector<std::int64_t>;

TEST_CASE("schedule text is read in decimal, and described canonically", "[plan]") {
  CHECK(BatchSchedule::parse(" 1.001k:2K,0:32  1.5M:64 2e9:1e2").describe() ==
        "0:32 1001:2000 1500000:64 2000000000:100");
  CHECK(BatchSchedule::parse("0:8 100:8").describe() == "8");
  CHECK(BatchSchedule::parse("0:1 9007199254740993:2").stages()[1].from == 9007199254740993);
  CHECK(BatchSchedule::parse_ramp("4:2:0.5K", 8).describe() == "0:4 252:6 504:8");
  const auto long_ramp = BatchSchedule::parse_ramp("1:1:1M", 1000);
  CHECK(long_ramp.describe().size() < 80);
  CHECK(long_ramp.describe() != BatchSchedule::parse_ramp("1:1:1M", 1000, RampRule::megatron).describe());
}

TEST_CASE("every invalid batch schedule is refused at construction", "[plan]") {
  for (const auto* text : {"", " ", "0", "-4", "4 8", "0:4 8", "1:4", "0:4.5", "0:", ":4", "0:4:4", "0:K",
                           "0:.", "0:4 0:8", "0:4 1e:8", "0:4 1.2.3:8", "0:4 1e19:8", "0:4 nan:8"}) {
    CAPTURE(text);
    CHECK_THROWS_AS(BatchSchedule::parse(text), OptionError);
  }
  for (const auto* text : {"", "4", "4:2", "4:2:9:9", "4:0:9", "0:2:9", "4:2:0", "8:2:9", "4:0.5:9"}) {
    CAPTURE(text);
    CHECK_THROWS_AS(BatchSchedule::parse_ramp(text, 8), OptionError);
  }
  CHECK_THROWS_MATCHES(RampupBatchManager({32, 16, 100, 1000}), OptionError,
                       Says({"32 to 100", "96 or 112"}));
  CHECK_THROWS_MATCHES(BatchSchedule::per_device(0.5, 3), OptionError, Says({"1.5 samples"}));
  CHECK(BatchSchedule::per_device(0.29, 100) == 29);
}

}  // namespace batch_schedule_test
