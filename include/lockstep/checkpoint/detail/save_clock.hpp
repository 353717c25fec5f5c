#pragma once

#include <lockstep/checkpoint/options.hpp>

#include <algorithm>
#include <chrono>

namespace lockstep::detail {

/// Says when a save is due by this process's clock. An interval that is an amount of training turns it off.
class SaveClock {
 public:
  using Clock = std::chrono::steady_clock;

  explicit SaveClock(const SaveInterval& every, Clock::time_point now = Clock::now())
      : every_(every), last_(now) {}

  bool is_due(Clock::time_point now = Clock::now()) const {
    return !every_ && now - last_ >= every_.time.value_or(std::max(usual_interval, work_per_save * cost_));
  }

  /// Call as a save ends.
  void note_save(Clock::time_point begin, Clock::time_point end = Clock::now()) {
    cost_ = end - begin;
    last_ = end;
  }

 private:
  using Seconds = std::chrono::duration<double>;
  static constexpr Seconds usual_interval = std::chrono::minutes(10);
  static constexpr double work_per_save = 20;

  SaveInterval every_;
  Clock::time_point last_;
  Seconds cost_{};
};

}  // namespace lockstep::detail
