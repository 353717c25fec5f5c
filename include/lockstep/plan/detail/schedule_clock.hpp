#pragma once

#include <lockstep/core/better.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numbers>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// The unit of applied work in which an amount is stated, if it is one.
inline std::optional<Unit> clock_unit(Unit unit) {
  if (unit == Unit::epochs || unit == Unit::fraction) return std::nullopt;
  return unit == Unit::steps ? Unit::updates : unit;
}

/// The member of an AppliedWork or a RunExtent that counts `unit`.
inline auto count_in(const auto& counts, Unit unit) {
  return unit == Unit::samples ? counts.samples : unit == Unit::tokens ? counts.tokens : counts.updates;
}

/// What moves a schedule's clock by one.
enum class Pace { update, step, epoch };

/// The work that a schedule sees.
struct ClockReading : AppliedWork {
  std::int64_t lead = 0;  ///< The run's steps, less the updates.
  std::int64_t epochs = 0;
};

/// A point in a run, as a count of applied updates, samples or tokens. Only stairs may count whole epochs.
struct Milestone {
  Unit unit = Unit::updates;
  double count = 0;
  bool in_steps = false;  ///< Counts the run's steps, however many updates each has.

  std::int64_t lead(const ClockReading& reading) const {
    return unit == Unit::updates && in_steps ? reading.lead : 0;
  }
  double now(const ClockReading& reading) const {
    return static_cast<double>(unit == Unit::epochs ? reading.epochs
                                                    : count_in(reading, unit) + lead(reading));
  }
};

/// How a clock's counts relate to a run.
struct ClockRules {
  double ticks_per_update = 1;  ///< How far one update moves the clock of updates.
  Pace pace = Pace::update;
  bool is_in_run = false;        ///< True if a Run tells it of steps and epochs.
  bool updates_end_run = false;  ///< True if that run's length counts this clock's updates.
};

/// Turns a schedule's amounts into milestones, in the preferred unit where there is a choice.
struct MilestoneFinder {
  const RunExtent* extent = nullptr;
  Unit preferred = Unit::updates;
  ClockRules rules{};

  std::optional<Milestone> run_end() const {
    for (const auto unit : {preferred, extent->unit, Unit::updates, Unit::samples, Unit::tokens}) {
      if (const auto count = count_in(*extent, unit)) return of_run(unit, *count, !rules.updates_end_run);
    }
    return std::nullopt;
  }

  /// A fraction is one of `whole`, and is not rounded.
  std::optional<Milestone> find(const Amount& amount, const std::optional<Milestone>& whole) const {
    const auto count = static_cast<double>(amount.count);
    if (rules.pace == Pace::epoch && amount.unit != Unit::fraction) {
      require(amount.unit == Unit::epochs || amount.count == 0,
              "per_epoch: the schedule has {}; give epochs or a fraction", to_string(amount));
      return Milestone{Unit::updates, count};
    }
    if (const auto unit = clock_unit(amount.unit)) return Milestone{*unit, count, amount.unit == Unit::steps};
    if (amount.count == 0 && amount.fraction == 0) return Milestone{preferred, 0};
    if (amount.unit == Unit::fraction) {
      if (!whole) return std::nullopt;
      return Milestone{whole->unit, amount.fraction * whole->count, whole->in_steps};
    }
    const auto reached = extent->plan ? extent->plan->reaching(amount) : std::nullopt;
    if (!reached) return std::nullopt;
    return preferred == Unit::updates ? of_run(preferred, reached->steps, true)
                                      : of_run(Unit::samples, reached->samples, true);
  }

  std::optional<Milestone> find_stair(const Amount& amount, const std::optional<Milestone>& whole) const {
    if (amount.unit != Unit::epochs || (!rules.is_in_run && !extent->plan)) return find(amount, whole);
    return Milestone{Unit::epochs, static_cast<double>(amount.count)};
  }

  Milestone of_run(Unit unit, std::int64_t count, bool in_steps) const {
    const auto clock = clock_unit(unit).value_or(Unit::updates);
    return {clock, static_cast<double>(count) * (clock == Unit::updates ? rules.ticks_per_update : 1),
            in_steps};
  }
};

/// Rounds up, but not for the error in a product such as 0.07 * 100.
inline double whole_count(double count) {
  const auto nearest = std::round(count);
  return std::abs(count - nearest) <= 1e-15 * count ? nearest : std::ceil(count);
}

inline double fall(Curve curve, double progress) {
  switch (curve) {
    case Curve::cosine:
      return (1 + std::cos(std::numbers::pi * progress)) / 2;
    case Curve::one_minus_sqrt:
      return 1 - std::sqrt(progress);
    case Curve::exponential:
      return std::exp2(1 - progress) - 1;
    default:
      return 1 - progress;
  }
}

inline double progress_between(double begin, double end, double now) {
  return now >= end ? 1 : now <= begin ? 0 : (now - begin) / (end - begin);
}

/// A schedule's rate and momentum, as functions of the applied work.
class LrCurve {
 public:
  explicit LrCurve(const LrShape& shape) : shape_(shape) {}

  const LrShape& shape() const { return shape_; }

  /// Turns the schedule's amounts into milestones of this run. Returns an error message if one is unknown.
  std::string resolve(const RunExtent& extent, const ClockRules& rules);

  bool counts(Unit unit) const;

  /// The run's end, if the schedule takes its own from that. Else 0.
  double run_end() const { return end_ && !shape_.end ? end_->count : 0; }

  bool warming_up(const ClockReading& applied) const { return warmup_.now(applied) < warmup_.count; }

  double rate(double peak, const ClockReading& applied, const ClockReading& at_warmup_end) const;
  std::optional<double> momentum(const ClockReading& applied, const ClockReading& at_warmup_end) const;

 private:
  bool is(LrKind kind) const { return shape_.kind == kind; }

  /// The unit that the schedule's own amounts ask for.
  Unit preferred_unit(Unit otherwise) const;

  /// The end of the warmup, in the unit of `other`.
  double warmup_end(const Milestone& other, const ClockReading& at_warmup_end) const;

  double rise(const ClockReading& applied) const;

  /// The decay factor, from 1 at the peak to 0 at the minimum.
  double decay(const ClockReading& applied, const ClockReading& at_warmup_end) const;

  double stairs_passed(const ClockReading& applied) const;

  double cycle(double top, double first, double last, const ClockReading& applied,
               const ClockReading& at_warmup_end) const;

  LrShape shape_;
  Milestone warmup_;
  Milestone decay_length_;
  std::optional<Milestone> end_;
  std::vector<Milestone> milestones_;
};

inline void validate_plateau(const PlateauOptions& options) {
  require(options.factor > 0 && options.factor < 1, "reduce_on_plateau: factor is {}; stay between 0 and 1",
          options.factor);
  require(options.patience >= 0 && options.cooldown >= 0 && options.threshold >= 0,
          "reduce_on_plateau: patience is {}, cooldown {} and threshold {}; give 0 or more for each",
          options.patience, options.cooldown, options.threshold);
}

struct PlateauState {
  bool has_best = false;
  double best = 0;
  std::int64_t bad_reports = 0;
  std::int64_t cooldown_left = 0;
  std::int64_t reductions = 0;

  void fields(auto&& field) {
    field("has_best", has_best);
    field("best", best);
    field("bad_reports", bad_reports);
    field("cooldown_left", cooldown_left);
    field("reductions", reductions);
  }
  bool operator==(const PlateauState&) const = default;

  /// True if the rate is reduced.
  bool observe(const PlateauOptions& options, double metric) {
    const auto margin =
        options.threshold * (options.threshold_kind == Threshold::relative ? std::abs(best) : 1);
    const bool beats_best = options.better == Better::lower ? metric < best - margin : metric > best + margin;
    if (std::isfinite(metric) && (!has_best || beats_best)) {
      has_best = true;
      best = metric;
      bad_reports = 0;
    } else if (cooldown_left == 0) {
      ++bad_reports;
    }
    if (cooldown_left > 0) --cooldown_left;
    if (bad_reports <= options.patience) return false;
    ++reductions;
    bad_reports = 0;
    cooldown_left = options.cooldown;
    return true;
  }

  double reduced(const PlateauOptions& options, double peak) const {
    return std::max(peak * std::pow(options.factor, static_cast<double>(reductions)),
                    std::min(peak, options.min_lr));
  }
};

struct ClockState {
  AppliedWork applied{};
  std::int64_t ticks = 0;  ///< Updates, as the schedule counts them.
  AppliedWork pending{};
  AppliedWork at_warmup_end{};  ///< Where a decay in another unit than the warmup's begins.
  PlateauState plateau{};
  /// The run's steps, samples and tokens, less those applied. 0 while each step has one update.
  AppliedWork lead{};
  std::int64_t lead_at_warmup_end = 0;
  std::int64_t epochs = 0;  ///< That the run has finished.

  /// Those that every version of a state has.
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
  /// A text that is equal for schedules that give equal rates in equal runs. The text is stored, and never
  /// changes.
  std::string describe() const;

  void set_extent(const RunExtent& extent);

  /// For a Run, before it sets the extent. It then calls the next two.
  void follow_run(Pace pace, bool updates_end_run);
  bool is_in_run() const { return rules_.is_in_run; }
  Pace pace() const { return rules_.pace; }

  /// Counts work of the run that no update has applied, or takes back some that two would.
  void add_lead(const AppliedWork& work);

  /// Returns how far that moves the clock of updates.
  std::int64_t move_to(const Progress& progress);

  /// True if the schedule knows all that it needs about the run.
  bool resolved() const { return missing_.empty(); }
  void require_resolved() const { require(resolved(), "{}", missing_); }

  void require_peak(double peak) const;

  /// Returns how far the clock of updates moved.
  std::int64_t step(const AppliedWork& work, WorkOutcome outcome = WorkOutcome::applied);

  bool report(double metric) { return state_.plateau.observe(plateau_.value(), metric); }
  bool follows_metric() const { return plateau_.has_value(); }

  /// The applied work as the schedule sees it.
  ClockReading reading() const;
  std::int64_t count() const { return count_in(reading(), unit_); }
  bool warming_up(const AppliedWork& reading) const { return curve_.warming_up({reading}); }
  bool counts(Unit unit) const { return curve_.counts(unit); }
  double run_end() const { return curve_.run_end(); }

  /// The rate for the next update.
  double rate(double peak) const;
  std::optional<double> momentum() const { return curve_.momentum(reading(), at_warmup_end()); }

  const ClockState& state() const { return state_; }
  void restore(const ClockState& state);

 private:
  void resolve(RunExtent extent);
  ClockReading at_warmup_end() const { return {state_.at_warmup_end, state_.lead_at_warmup_end}; }
  void note_warmup_end();

  LrCurve curve_;
  std::optional<PlateauOptions> plateau_;
  Unit unit_;
  std::int64_t ticks_per_update_;
  ClockRules rules_{static_cast<double>(ticks_per_update_)};
  std::optional<StepPlan> plan_;  ///< Gives the epochs, outside a Run.
  std::string missing_;
  ClockState state_;
};

/// One number for a single parameter group, else a list.
inline std::string rates_text(const std::vector<double>& rates) {
  return rates.size() == 1 ? fmt::to_string(rates[0]) : fmt::format("[{}]", fmt::join(rates, ", "));
}

inline bool all_zero(const std::vector<double>& rates) {
  return std::ranges::all_of(rates, [](double rate) { return rate == 0; });
}

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/plan/detail/schedule_clock_inl.hpp>
#endif
