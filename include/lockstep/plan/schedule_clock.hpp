#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/plateau.hpp>

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep {

/// What a schedule counts when it names no unit itself.
enum class LrClock {
  updates,
  samples,
  tokens,
  /// Accelerate's convention: an update counts once for each process. Depends on the layout.
  per_process,
};

/// What became of the work given to `ProcessAwareScheduler::step`.
enum class WorkOutcome {
  applied,       ///< The optimizer stepped.
  accumulating,  ///< It will count when the update is applied.
  skipped,       ///< The update was dropped, with what had accumulated for it.
};

struct SchedulerOptions {
  Layout layout{};
  LrClock clock = LrClock::updates;
  /// The length of the run, for a schedule with no end of its own. `set_extent` can give it later.
  std::optional<RunExtent> extent{};
};

namespace detail {

struct ClockState {
  AppliedWork applied{};
  std::int64_t ticks = 0;  ///< Updates, as the schedule counts them.
  AppliedWork pending{};
  AppliedWork warm{};  ///< The clocks when the warmup ended, where a decay in another unit begins.
  PlateauState plateau{};

  void fields(auto&& field) {
    field("applied", applied);
    field("ticks", ticks);
    field("pending", pending);
    field("warm", warm);
    field("plateau", plateau);
  }
  bool operator==(const ClockState&) const = default;
};

/// The arithmetic of ProcessAwareScheduler: counts applied work and reads a schedule by it.
class ScheduleClock {
 public:
  ScheduleClock(const LrSchedule& schedule, const SchedulerOptions& options)
      : schedule_(schedule),
        unit_(options.clock == LrClock::samples  ? Unit::samples
              : options.clock == LrClock::tokens ? Unit::tokens
                                                 : Unit::updates),
        ticks_per_update_(options.clock == LrClock::per_process ? options.layout.world_size : 1) {
    validate(options.layout, "ProcessAwareScheduler");
    place(options.extent.value_or(RunExtent{}));
    if (options.extent) require_placed();
  }

  ScheduleClock(const PlateauSchedule& schedule, const SchedulerOptions& options)
      : ScheduleClock(LrSchedule({.name = "reduce_on_plateau",
                                  .warmup = schedule.options.warmup,
                                  .min_lr = schedule.options.min_lr}),
                      options) {
    validate(schedule.options);
    plateau_ = schedule.options;
  }

  void set_extent(const RunExtent& extent) {
    place(extent);
    require_placed();
  }

  /// Whether the schedule knows all that it needs about the run.
  bool placed() const { return missing_.empty(); }
  void require_placed() const { require(placed(), "{}", missing_); }

  void require_peak(double peak) const {
    require(schedule_.shape_.min_lr <= peak, "{}: min_lr is {}; stay at or below the optimizer's rate, {}",
            schedule_.shape_.name, schedule_.shape_.min_lr, peak);
  }

  /// Returns how far the clock of updates moved.
  std::int64_t step(const AppliedWork& work, WorkOutcome outcome = WorkOutcome::applied) {
    require_placed();
    require(
        work.samples >= 0 && work.tokens >= 0 && work.updates >= (outcome == WorkOutcome::applied ? 1 : 0),
        "ProcessAwareScheduler: the work is {} updates, {} samples and {} tokens; give {{1, samples, "
        "tokens}}",
        work.updates, work.samples, work.tokens);
    const AppliedWork total{0, state_.pending.samples + work.samples, state_.pending.tokens + work.tokens};
    if (outcome != WorkOutcome::applied) {
      state_.pending = outcome == WorkOutcome::accumulating ? total : AppliedWork{};
      return 0;
    }
    const auto& before = state_.applied;
    const AppliedWork after{before.updates + work.updates, before.samples + total.samples,
                            before.tokens + total.tokens};
    for (const auto unit : {Unit::samples, Unit::tokens}) {
      require<UsageError>(count_in(after, unit) > 0 || (unit_ != unit && !schedule_.counts(unit)),
                          "ProcessAwareScheduler: the schedule counts {0}, but the update has none; say how "
                          "many {0} each update holds",
                          unit == Unit::samples ? "samples" : "tokens");
    }
    const bool was_warming_up = warming_up(reading());
    state_.applied = after;
    state_.ticks += work.updates * ticks_per_update_;
    state_.pending = {};
    if (was_warming_up) state_.warm = reading();
    return work.updates * ticks_per_update_;
  }

  bool report(double metric) { return state_.plateau.observe(plateau_.value(), metric); }

  /// The applied work as the schedule sees it.
  AppliedWork reading() const { return {state_.ticks, state_.applied.samples, state_.applied.tokens}; }
  std::int64_t count() const { return count_in(reading(), unit_); }
  bool warming_up(const AppliedWork& reading) const { return schedule_.warming_up(reading); }
  bool counts(Unit unit) const { return schedule_.counts(unit); }

  /// For the next update.
  double rate(double peak) const {
    require_placed();
    return schedule_.rate(plateau_ ? state_.plateau.reduced(*plateau_, peak) : peak, reading(), state_.warm);
  }
  std::optional<double> momentum() const { return schedule_.momentum(reading(), state_.warm); }

  const ClockState& state() const { return state_; }
  void restore(const ClockState& state) {
    require(state.ticks >= 0 && state.applied.updates >= 0 && state.applied.samples >= 0 &&
                state.applied.tokens >= 0,
            "ProcessAwareScheduler: the state has a negative count; take it from state()");
    state_ = state;
  }

 private:
  void place(RunExtent extent) {
    if (unit_ != Unit::updates) extent.unit = unit_;
    missing_ = schedule_.place(extent, static_cast<double>(ticks_per_update_));
  }

  LrSchedule schedule_;
  std::optional<PlateauOptions> plateau_;
  Unit unit_;
  std::int64_t ticks_per_update_;
  std::string missing_;
  ClockState state_;
};

}  // namespace detail
}  // namespace lockstep
