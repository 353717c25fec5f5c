#include <lockstep/checkpoint/detail/save_clock.hpp>

#include <catch2/catch_test_macros.hpp>

namespace save_clock_test {
using namespace lockstep;
using namespace std::chrono_literals;
using lockstep::detail::SaveClock;

constexpr SaveClock::Clock::time_point start{};

TEST_CASE("by default a save is due every 10 minutes, or more rarely if it would cost over 5%",
          "[checkpoint]") {
  SaveClock clock(CheckpointOptions().every, start);
  CHECK(!clock.is_due(start + 599s));
  CHECK(clock.is_due(start + 600s));
  clock.note_save(start + 10min, start + 12min);
  CHECK(!clock.is_due(start + 51min));
  CHECK(clock.is_due(start + 52min));
}

TEST_CASE("a stated time is kept whatever a save costs, and an amount turns the clock off", "[checkpoint]") {
  SaveClock clock(30s, start);
  clock.note_save(start, start + 1min);
  CHECK(!clock.is_due(start + 89s));
  CHECK(clock.is_due(start + 90s));
  CHECK(!SaveClock(steps(5), start).is_due(start + 48h));
}

}  // namespace save_clock_test
