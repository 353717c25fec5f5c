#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/schedule/lr_curve.hpp>
#include <lockstep/detail/schedule/milestone.hpp>
#include <lockstep/detail/schedule/plateau_state.hpp>
#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/plateau.hpp>
#include <lockstep/plan/scheduler_options.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep::detail {

struct ClockState {
  AppliedWork applied{};
  std::int64_t ticks = 0;  ///< Updates, as the schedule counts them.
  AppliedWork pending{};
  AppliedWork at_warmup_end{};  ///< Where a decay in another unit than the warmup's begins.
  PlateauState plateau{};

  void fields(auto&& field) {
    field("applied", applied);
    field("ticks", ticks);
    field("pending", pending);
    field("warm", at_warmup_end);
    field("plateau", plateau);
  }
  bool operator==(const ClockState&) const = default;
};

/// The arithmetic of ProcessAwareScheduler: counts applied work and reads a schedule by it.
class ScheduleClock {
 public:
  ScheduleClock(const LrSchedule& schedule, const SchedulerOptions& options);
  ScheduleClock(const PlateauSchedule& schedule, const SchedulerOptions& options);
  /// Equal for schedules that give equal rates in equal runs. It is stored, and never changes.
  std::string describe() const;

  void set_extent(const RunExtent& extent);

  /// Whether the schedule knows all that it needs about the run.
  bool resolved() const { return missing_.empty(); }
  void require_resolved() const { require(resolved(), "{}", missing_); }

  void require_peak(double peak) const;

  /// Returns how far the clock of updates moved.
  std::int64_t step(const AppliedWork& work, WorkOutcome outcome = WorkOutcome::applied);

  bool report(double metric) { return state_.plateau.observe(plateau_.value(), metric); }

  /// The applied work as the schedule sees it.
  AppliedWork reading() const { return {state_.ticks, state_.applied.samples, state_.applied.tokens}; }
  std::int64_t count() const { return count_in(reading(), unit_); }
  bool warming_up(const AppliedWork& reading) const { return curve_.warming_up(reading); }
  bool counts(Unit unit) const { return curve_.counts(unit); }

  /// For the next update.
  double rate(double peak) const;
  std::optional<double> momentum() const { return curve_.momentum(reading(), state_.at_warmup_end); }

  const ClockState& state() const { return state_; }
  void restore(const ClockState& state);

 private:
  void resolve(RunExtent extent);

  LrCurve curve_;
  std::optional<PlateauOptions> plateau_;
  Unit unit_;
  std::int64_t ticks_per_update_;
  std::string missing_;
  ClockState state_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/schedule/schedule_clock_inl.hpp>
#endif
