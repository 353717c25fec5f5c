#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/detail/base/checks.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/schedule/milestone.hpp>
#include <lockstep/detail/schedule/plateau_state.hpp>
#include <lockstep/detail/schedule/schedule_clock.hpp>
#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/plateau.hpp>
#include <lockstep/plan/scheduler_options.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

LOCKSTEP_INLINE ScheduleClock::ScheduleClock(const LrSchedule& schedule, const SchedulerOptions& options)
    : curve_(schedule.shape_),
      unit_(options.clock == LrClock::samples  ? Unit::samples
            : options.clock == LrClock::tokens ? Unit::tokens
                                               : Unit::updates),
      ticks_per_update_(options.clock == LrClock::per_process ? options.layout.world_size : 1) {
  validate(options.layout, "ProcessAwareScheduler");
  resolve(options.extent.value_or(RunExtent{}));
  if (options.extent) require_resolved();
}

LOCKSTEP_INLINE ScheduleClock::ScheduleClock(const PlateauSchedule& schedule, const SchedulerOptions& options)
    : ScheduleClock(LrSchedule({.name = "reduce_on_plateau",
                                .warmup = schedule.options.warmup,
                                .min_lr = schedule.options.min_lr}),
                    options) {
  validate_plateau(schedule.options);
  plateau_ = schedule.options;
}

LOCKSTEP_INLINE std::string ScheduleClock::describe() const {
  constexpr const char* curves[] = {"linear", "cosine", "one_minus_sqrt", "exponential"};
  const auto& shape = curve_.shape();
  const LrShape usual;
  std::vector<std::string> parts;
  const auto add = [&](bool unusual, const char* name, const auto& value) {
    if (unusual) parts.push_back(fmt::format("{} {}", name, value));
  };
  add(shape.warmup.count != 0 || shape.warmup.fraction != 0, "warmup", to_string(shape.warmup));
  add(shape.end.has_value(), "end", text_of(shape.end));
  add(shape.decay_length.has_value(), "decay", text_of(shape.decay_length));
  for (const auto& [name, member] : {std::pair{"min_lr", &LrShape::min_lr},
                                     {"min_factor", &LrShape::min_factor},
                                     {"warmup_from", &LrShape::warmup_from},
                                     {"cycles", &LrShape::cycles},
                                     {"power", &LrShape::power}}) {
    add(shape.*member != usual.*member, name, shape.*member);
  }
  add(shape.warmup_curve != usual.warmup_curve, "warmup_curve", curves[static_cast<int>(shape.warmup_curve)]);
  add(shape.decay_curve != usual.decay_curve, "decay_curve", curves[static_cast<int>(shape.decay_curve)]);
  add(shape.kind == LrKind::waves, "restart", "smooth");
  add(shape.model_size != 0, "model_size", shape.model_size);
  add(shape.three_phase, "three_phase", true);
  if (shape.momentum)
    add(true, "momentum", fmt::format("{} to {}", shape.momentum->low, shape.momentum->high));
  if (plateau_) {
    parts.push_back(fmt::format("{} is better, factor {}, patience {}, {} threshold {}, cooldown {}",
                                plateau_->better == Better::lower ? "lower" : "higher", plateau_->factor,
                                plateau_->patience,
                                plateau_->threshold_kind == Threshold::relative ? "relative" : "absolute",
                                plateau_->threshold, plateau_->cooldown));
  }
  add(unit_ != Unit::updates, "clock", unit_ == Unit::samples ? "samples" : "tokens");
  add(ticks_per_update_ != 1, "ticks per update", ticks_per_update_);
  return fmt::format("{}({})", shape.name, fmt::join(parts, ", "));
}

LOCKSTEP_INLINE void ScheduleClock::set_extent(const RunExtent& extent) {
  resolve(extent);
  require_resolved();
}

LOCKSTEP_INLINE void ScheduleClock::require_peak(double peak) const {
  require(curve_.shape().min_lr <= peak, "{}: min_lr is {}; stay at or below the optimizer's rate, {}",
          curve_.shape().name, curve_.shape().min_lr, peak);
}

LOCKSTEP_INLINE std::int64_t ScheduleClock::step(const AppliedWork& work, WorkOutcome outcome) {
  require_resolved();
  require(work.samples >= 0 && work.tokens >= 0 && work.updates >= (outcome == WorkOutcome::applied ? 1 : 0),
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
    require<UsageError>(count_in(after, unit) > 0 || (unit_ != unit && !curve_.counts(unit)),
                        "ProcessAwareScheduler: the schedule counts {0}, but the update has none; say how "
                        "many {0} each update holds",
                        unit == Unit::samples ? "samples" : "tokens");
  }
  const bool was_warming_up = warming_up(reading());
  state_.applied = after;
  state_.ticks += work.updates * ticks_per_update_;
  state_.pending = {};
  if (was_warming_up) state_.at_warmup_end = reading();
  return work.updates * ticks_per_update_;
}

LOCKSTEP_INLINE double ScheduleClock::rate(double peak) const {
  require_resolved();
  return curve_.rate(plateau_ ? state_.plateau.reduced(*plateau_, peak) : peak, reading(),
                     state_.at_warmup_end);
}

LOCKSTEP_INLINE void ScheduleClock::restore(const ClockState& state) {
  require(state.ticks >= 0 && state.applied.updates >= 0 && state.applied.samples >= 0 &&
              state.applied.tokens >= 0,
          "ProcessAwareScheduler: the state has a negative count; take it from state()");
  state_ = state;
}

LOCKSTEP_INLINE void ScheduleClock::resolve(RunExtent extent) {
  if (unit_ != Unit::updates) extent.unit = unit_;
  missing_ = curve_.resolve(extent, static_cast<double>(ticks_per_update_));
}

}  // namespace lockstep::detail
