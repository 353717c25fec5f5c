#include <lockstep/plan/describe.hpp>
#include <lockstep/plan/detail/schedule_clock.hpp>

#include <catch2/catch_approx.hpp>
#include <catch2/catch_test_macros.hpp>

#include <algorithm>

#include "support/errors.hpp"

namespace schedule_clock_test {
using namespace lockstep;
using Catch::Approx;
using detail::ScheduleClock;
using support::Says;
using Rates = std::vector<double>;

/// The rate before each step and after the last, with 8 tokens a sample. A new clock takes over at each step.
Rates rates_of(const LrSchedule& schedule, const StepPlan& plan, Amount length, bool tokens_known = true) {
  const auto extent = plan.extent(length, tokens_known ? std::optional<std::int64_t>(8) : std::nullopt);
  Rates rates;
  detail::ClockState state;
  for (std::int64_t step = 0; step <= plan.reaching(length, 8)->steps; ++step) {
    ScheduleClock clock(schedule, {.extent = extent});
    clock.restore(state);
    rates.push_back(clock.rate(1));
    clock.step({1, plan.at(step).size, 8 * plan.at(step).size});
    state = clock.state();
  }
  return rates;
}

std::int64_t peak_of(const Rates& rates) {
  return std::max_element(rates.begin(), rates.end()) - rates.begin();
}

TEST_CASE("any unit of warmup works with any unit of length, under a ramp", "[plan]") {
  const StepPlan plan(
      {.dataset_size = 40, .batch = BatchSchedule::parse("0:4 16:8")});  // 7 steps, then 5 each.
  for (const auto length : {steps(22), updates(22), samples(160), tokens(1280), epochs(4)}) {
    for (const auto warmup : {steps(7), updates(7), samples(40), tokens(320), epochs(1)}) {
      for (const bool tokens_known : {true, false}) {
        CAPTURE(to_string(length), to_string(warmup), tokens_known);
        const auto rates = rates_of(linear({.warmup = warmup}), plan, length, tokens_known);
        REQUIRE(rates.size() == 23);
        CHECK(rates[0] == 0);
        CHECK(peak_of(rates) == 7);
        CHECK(rates[7] == 1);
        CHECK(rates[22] == 0);
        CHECK(rates[12] == Approx(2.0 / 3));
        for (const auto& other : {cosine({.warmup = warmup}), inverse_sqrt({.warmup = warmup}),
                                  warmup_stable_decay({.warmup = warmup})}) {
          const auto others = rates_of(other, plan, length, tokens_known);
          CHECK(peak_of(others) == 7);
          CHECK(others[22] < 0.6);
        }
        const auto cycle = rates_of(one_cycle({.warmup = warmup}), plan, length, tokens_known);
        CHECK(cycle[peak_of(cycle)] == 1);
        CHECK(cycle[22] == Approx(4e-6));
      }
    }
    const bool in_updates = length.unit != Unit::samples && length.unit != Unit::tokens;
    CHECK(peak_of(rates_of(cosine({.warmup = fraction(0.25)}), plan, length)) == (in_updates ? 6 : 7));
  }
}

TEST_CASE("stairs count epochs by the plan, or any other unit", "[plan]") {
  const StepPlan plan({.dataset_size = 8, .batch = 4});
  const Rates expected{1, 1, 0.5, 0.5, 0.25, 0.25, 0.125};
  for (const auto every : {epochs(1), updates(2), steps(2), samples(8), fraction(1.0 / 3)})
    CHECK(rates_of(step_decay(StepDecayOptions{.every = every, .factor = 0.5}), plan, epochs(3)) == expected);
  CHECK(rates_of(multi_step_decay(MultiStepDecayOptions{.milestones = {updates(2), epochs(2), fraction(1)},
                                                        .factor = 0.5}),
                 plan, epochs(3)) == expected);
  CHECK_THROWS_MATCHES(exponential_decay(ExponentialDecayOptions{}), OptionError,
                       support::Says({"factor is 0"}));
  CHECK_THROWS_MATCHES(ScheduleClock(step_decay(), {}).rate(1), OptionError,
                       support::Says({"an epoch is unknown"}));
}

TEST_CASE("a decay over one epoch ends with the data, whatever the accumulation", "[plan]") {
  const auto extent = StepPlan({.dataset_size = 96, .batch = 12}).extent(epochs(1));
  for (const int micro_batches : {1, 4}) {
    ScheduleClock clock(linear(), {.extent = extent});
    for (int micro_batch = 0; micro_batch < 8 * micro_batches; ++micro_batch) {
      const int updates_done = micro_batch / micro_batches;
      CHECK(clock.rate(8) == 8 - updates_done);
      clock.step({1, 12 / micro_batches},
                 (micro_batch + 1) % micro_batches == 0 ? WorkOutcome::applied : WorkOutcome::accumulating);
    }
    CHECK(clock.rate(8) == 0);
    CHECK(clock.state().applied == AppliedWork{8, 96});
  }
}

TEST_CASE("a skipped update moves no clock", "[plan]") {
  ScheduleClock clock(constant({.warmup = samples(100)}), {});
  clock.step({1, 10}, WorkOutcome::accumulating);
  clock.step({1, 10}, WorkOutcome::skipped);
  CHECK(clock.rate(1) == 0);
  clock.step({1, 25});
  CHECK(clock.rate(1) == 0.25);
}

TEST_CASE("a fraction of the run is rounded up, but not for an error in the last bit", "[plan]") {
  CHECK(peak_of(rates_of(linear({.warmup = fraction(0.07)}), StepPlan({}), steps(100))) == 7);
  CHECK(peak_of(rates_of(linear({.warmup = fraction(0.071)}), StepPlan({}), steps(100))) == 8);
}

TEST_CASE("a schedule says what it needs to know about the run", "[plan]") {
  const auto unknown = StepPlan({}).extent(epochs(3));
  const auto place = [&](const LrSchedule& schedule) { ScheduleClock(schedule, {}).set_extent(unknown); };
  CHECK_THROWS_MATCHES(place(cosine()), OptionError, Says({"cosine", "length of the run", ".end"}));
  CHECK_THROWS_MATCHES(place(constant({.warmup = epochs(1)})), OptionError, Says({"epochs(1)", "an epoch"}));
  CHECK_THROWS_MATCHES(place(inverse_sqrt({.warmup = fraction(0.1)})), OptionError, Says({"fraction(0.1)"}));
  CHECK_THROWS_AS(place(warmup_stable_decay({.decay = tokens(9), .end = updates(9)})), OptionError);
  CHECK_NOTHROW(place(cosine({.warmup = fraction(0.1), .end = tokens(1000)})));
  CHECK_THROWS_AS(ScheduleClock(cosine(), {}).step({1}), OptionError);
  CHECK_THROWS_MATCHES(ScheduleClock(constant({.warmup = tokens(9)}), {}).step({1, 4}), UsageError,
                       Says({"tokens"}));
}

TEST_CASE("a schedule refuses options that cannot work", "[plan]") {
  CHECK_THROWS_MATCHES(linear({.warmup = updates(9), .end = updates(5)}), OptionError,
                       Says({"updates(9)", "updates(5)"}));
  CHECK_THROWS_AS(linear({.warmup = updates(-1)}), OptionError);
  CHECK_THROWS_AS(linear({.warmup = fraction(std::nan(""))}), OptionError);
  CHECK_THROWS_AS(cosine({.min_lr = 0.1, .min_factor = 0.1}), OptionError);
  CHECK_THROWS_AS(cosine({.cycles = 0}), OptionError);
  CHECK_THROWS_AS(noam({.warmup = updates(0)}), OptionError);
  CHECK_THROWS_AS(ScheduleClock(reduce_on_plateau({.factor = 1}), {}), OptionError);
}

TEST_CASE("a plateau lowers the rate after its patience, rests, and stops at the minimum", "[plan]") {
  ScheduleClock clock(reduce_on_plateau({.factor = 0.5, .patience = 1, .cooldown = 1, .min_lr = 0.2}), {});
  Rates rates;
  for (const double metric : {5.0, 4.0, 4.0, std::nan(""), 4.0, 4.0, 4.0, 3.0, 3.0, 3.0}) {
    clock.report(metric);
    rates.push_back(clock.rate(1));
  }
  CHECK(rates == Rates{1, 1, 1, 0.5, 0.5, 0.5, 0.25, 0.25, 0.25, 0.2});
}

}  // namespace schedule_clock_test
