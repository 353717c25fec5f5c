#pragma once

#include <lockstep/detail/schedule/schedule_clock.hpp>

#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {

struct SchedulerState {
  int version = 2;
  detail::ClockState clock{};
  std::vector<double> peaks{};  ///< By parameter group.
  /// For the next update, if a LibTorch scheduler or the program itself has set them.
  std::vector<double> rates{};
  std::int64_t torch_steps = 0;       ///< A LibTorch scheduler's own counter.
  std::vector<double> asked_peaks{};  ///< Those that the program started with.
  std::string schedule{};             ///< In words, for comparing.

  void fields(auto&& field) {
    field("version", version);
    field("clock", clock);
    field("peaks", peaks);
    field("rates", rates);
    field("torch_steps", torch_steps);
    if (version < 2) return;
    field("asked_peaks", asked_peaks);
    field("schedule", schedule);
  }

  bool operator==(const SchedulerState&) const = default;
};

}  // namespace lockstep
