#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/rampup.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <catch2/catch_test_macros.hpp>

#include <random>
#include <vector>

#include "support/errors.hpp"

namespace rampup_test {
using namespace lockstep;
using Sizes = std::vector<std::int64_t>;
using support::Says;

TEST_CASE("a ramp resumed after step 5 goes on with the same size and position", "[plan]") {
  const auto ramp = BatchSchedule::parse("0:4 16:8 32:12");

  RampupBatchManager killed(ramp);
  while (killed.steps() < 5) killed.update();
  RampupBatchManager resumed(ramp);
  resumed.restore(killed.state());
  CHECK(resumed.batch_size() == 8);
  CHECK(resumed.samples() == 24);
  CHECK(RampupBatchManager(ramp, 5).state() == killed.state());
  CHECK(StepPlan({.batch = ramp}).at(5).before.position == 24);
  CHECK_THROWS_MATCHES(RampupBatchManager(4).restore(killed.state()), OptionError,
                       Says({"0:4 16:8", "\"4\""}));
}

TEST_CASE("token thresholds give the same batches on any number of ranks", "[plan]") {
  for (int world = 1; world <= 7; ++world) {
    Sizes sizes;
    for (RampupBatchManager ramp(BatchSchedule::parse("0:2 64:6 160:10", 8)); ramp.steps() < 7;
         ramp.update()) {
      sizes.push_back(0);
      for (int rank = 0; rank < world; ++rank) sizes.back() += ramp.accumulation(1, {rank, world});
    }
    CHECK(sizes == Sizes{2, 2, 2, 2, 6, 6, 10});
  }
}

TEST_CASE("a ramp over a trillion samples is recovered without replay", "[plan]") {
  const RampOptions ramp{.start = 1, .increment = 1, .final_size = 3, .samples = 1'000'000'000'000};
  const RampupBatchManager manager(ramp, 750'000'000'001);
  CHECK(manager.ramp_steps() == 750'000'000'000);
  CHECK(manager.ramp_samples() == ramp.samples);
  CHECK(manager.samples() == ramp.samples + 3);
  CHECK(!manager.ramping());
  CHECK(RampupBatchManager(ramp, 749'999'999'999).batch_size() == 2);
}

}  // namespace rampup_test
