#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/rampup.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <catch2/catch_test_macros.hpp>

#include <random>
#include <vector>

#include "support/errors.hpp"

namespace step_plan_test {
using namespace lockstep;
using support::Says;
using Sizes = std::vector<std::int64_t>;

Sizes first_sizes(const StepPlanOptions& options, std::int64_t count) {
  Sizes sizes;
  for (std::int64_t step = 0; step < count; ++step) sizes.push_back(StepPlan(options).at(step).size);
  return sizes;
}

TEST_CASE("an epoch's last step is short, dropped or carried", "[plan]") {
  CHECK(first_sizes({.dataset_size = 10, .batch = 4}, 6) == Sizes{4, 4, 2, 4, 4, 2});
  CHECK(StepPlan({10, 4, EpochEnd::drop}).at(2).before == Progress{2, 8, 10, 1, 0});
  CHECK(StepPlan({10, 4, EpochEnd::carry}).at(2) == PlannedStep{{2, 8, 8, 0, 2}, 4, {3, 12, 12, 1, 0}});
  CHECK(StepPlan({10, 2, EpochEnd::short_step, 3}).at(2).after == Progress{3, 6, 10, 1, 0});
  CHECK_THROWS_MATCHES(StepPlan({3, 4, EpochEnd::drop}), OptionError, Says({"4", "3 samples", "short_step"}));
}

TEST_CASE("jumping to a step or a position agrees with walking there", "[plan]") {
  std::mt19937 random(1);
  const auto up_to = [&](unsigned most) { return static_cast<std::int64_t>(1 + random() % most); };
  for (int trial = 0; trial < 600; ++trial) {
    const auto second = up_to(150);
    StepPlanOptions options{.batch = BatchSchedule::thresholds(
                                {{0, up_to(9)}, {second, up_to(9)}, {second + up_to(90), up_to(12)}}),
                            .epoch_end = static_cast<EpochEnd>(trial % 3)};
    if (trial % 7 != 0) options.dataset_size = up_to(30) + (options.epoch_end == EpochEnd::drop ? 11 : 0);
    if (trial % 2 == 0) options.max_steps_per_epoch = up_to(7);
    CAPTURE(trial);
    const StepPlan plan(options);
    Progress progress;
    for (std::int64_t step = 0; step < 100; ++step) {
      const auto walked = plan.next(progress);
      progress = walked.after;
      if (walked.size < 1 || !(plan.at(step) == walked)) FAIL("step " << step);
      if (step % 33 != 0) continue;
      REQUIRE(plan.at_position(walked.before.position) == walked);
      REQUIRE(plan.at_position(walked.after.position - 1) == walked);
    }
  }
}

TEST_CASE("a run's extent is known in every unit that can be", "[plan]") {
  const StepPlan plan({.dataset_size = 100, .batch = 30});
  const auto two_epochs = plan.extent(epochs(2), 8);
  CHECK(two_epochs.updates == 8);
  CHECK(two_epochs.samples == 200);
  CHECK(two_epochs.tokens == 1600);
  CHECK(plan.extent(samples(101)).updates == 5);
  CHECK(plan.extent(tokens(481), 8).updates == 3);
  CHECK(plan.extent(steps(5)).samples == 130);
  CHECK(!plan.extent(tokens(481)).updates);
  CHECK(!StepPlan({.batch = 30}).extent(epochs(2)).updates);
  CHECK(StepPlan({.dataset_size = 7, .batch = 2}).extent(epochs(1'000'000'000'000)).updates ==
        4'000'000'000'000);
  CHECK_THROWS_AS(plan.extent(fraction(0.5)), OptionError);
  CHECK_THROWS_MATCHES(plan.at(detail::max_count / 2), OptionError, Says({"64 bits"}));
}

TEST_CASE("steps follow a batch schedule", "[plan]") {
  const auto ramp = BatchSchedule::parse("0:4 16:8 32:12");
  CHECK(first_sizes({.batch = ramp}, 7) == Sizes{4, 4, 4, 4, 8, 8, 12});
}

}  // namespace step_plan_test
