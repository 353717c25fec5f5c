#include <lockstep/plan/detail/step_rule.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <vector>

namespace step_rule_test {
using namespace lockstep;
using namespace lockstep::detail;
using Sizes = std::vector<std::int64_t>;

TEST_CASE("a tail decides the size of a step for which too few samples are left", "[plan]") {
  const auto [tail, sizes] = GENERATE(table<Tail, Sizes>({{Tail::shorten, {0, 3, 4, 4}},
                                                          {Tail::drop, {0, 0, 4, 4}},
                                                          {Tail::carry, {0, 4, 4, 4}},
                                                          {Tail::pad, {0, 4, 4, 4}}}));
  CHECK(Sizes{step_size(tail, 4, 0), step_size(tail, 4, 3), step_size(tail, 4, 4), step_size(tail, 4, 5)} ==
        sizes);
  CHECK(steps_in(tail, 4, 8) == 2);
  CHECK(steps_in(tail, 4, 11) == (tail == Tail::drop ? 2 : 3));
}

TEST_CASE("a carried step may span several epochs, and a cap ends an epoch early", "[plan]") {
  const BatchSchedule batch = 7;
  CHECK(StepRule{batch, Tail::carry, {}}.next({}, DatasetSupply{3}).after ==
        Progress{.steps = 1, .samples = 7, .position = 7, .epoch = 2});
  CHECK(StepRule{batch, Tail::carry, 1}.next({}, DatasetSupply{30}).after ==
        Progress{.steps = 1, .samples = 7, .position = 30, .epoch = 1});
}

}  // namespace step_rule_test
