#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/plan/detail/schedule_clock.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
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
                                     {"power", &LrShape::power},
                                     {"factor", &LrShape::factor}}) {
    add(shape.*member != usual.*member, name, shape.*member);
  }
  for (const auto& milestone : shape.milestones) add(true, "at", to_string(milestone));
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

LOCKSTEP_INLINE void ScheduleClock::follow_run(Pace pace, bool updates_end_run) {
  require(pace == Pace::update || (unit_ == Unit::updates && ticks_per_update_ == 1),
          "Run: a schedule that moves per step or per epoch has another clock too; leave `clock` out");
  rules_ = {rules_.ticks_per_update, pace, true, updates_end_run};
}

LOCKSTEP_INLINE void ScheduleClock::add_lead(const AppliedWork& work) {
  const bool was_warming_up = curve_.warming_up(reading());
  auto& lead = state_.lead;
  lead = {lead.updates + (rules_.pace == Pace::update ? work.updates * ticks_per_update_ : 0),
          lead.samples + work.samples, lead.tokens + work.tokens};
  if (was_warming_up) note_warmup_end();
}

LOCKSTEP_INLINE std::int64_t ScheduleClock::move_to(const Progress& progress) {
  state_.epochs = progress.epoch;
  if (rules_.pace == Pace::update) return 0;
  const bool was_warming_up = curve_.warming_up(reading());
  state_.lead.updates = 0;
  const auto before =
      std::exchange(state_.ticks, rules_.pace == Pace::step ? progress.steps : progress.epoch);
  if (was_warming_up) note_warmup_end();
  return state_.ticks - before;
}

LOCKSTEP_INLINE ClockReading ScheduleClock::reading() const {
  const auto& [updates, samples, tokens] = state_.applied;
  return {{state_.ticks, samples + state_.lead.samples, tokens + state_.lead.tokens},
          state_.lead.updates,
          plan_ ? plan_->after_steps(updates).epoch : state_.epochs};
}

LOCKSTEP_INLINE void ScheduleClock::note_warmup_end() {
  const auto now = reading();
  state_.at_warmup_end = {now.updates, now.samples, now.tokens};
  state_.lead_at_warmup_end = now.lead;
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
  const bool was_warming_up = curve_.warming_up(reading());
  const auto ticks = rules_.pace == Pace::update ? work.updates * ticks_per_update_ : 0;
  state_.applied = after;
  state_.ticks += ticks;
  state_.pending = {};
  if (was_warming_up) note_warmup_end();
  return ticks;
}

LOCKSTEP_INLINE double ScheduleClock::rate(double peak) const {
  require_resolved();
  return curve_.rate(plateau_ ? state_.plateau.reduced(*plateau_, peak) : peak, reading(), at_warmup_end());
}

LOCKSTEP_INLINE void ScheduleClock::restore(const ClockState& state) {
  require(state.ticks >= 0 && state.applied.updates >= 0 && state.applied.samples >= 0 &&
              state.applied.tokens >= 0,
          "ProcessAwareScheduler: the state has a negative count; take it from state()");
  state_ = state;
}

LOCKSTEP_INLINE void ScheduleClock::resolve(RunExtent extent) {
  if (unit_ != Unit::updates) extent.unit = unit_;
  missing_ = curve_.resolve(extent, rules_);
  plan_ = !rules_.is_in_run && curve_.counts(Unit::epochs) ? extent.plan : std::nullopt;
}

LOCKSTEP_INLINE std::string LrCurve::resolve(const RunExtent& extent, const ClockRules& rules) {
  auto unit = preferred_unit(extent.unit);
  // A decay of so many updates must be counted back from an end in updates.
  const bool decay_has_unit = shape_.decay_length && clock_unit(shape_.decay_length->unit);
  if (extent.by_samples && unit == Unit::updates && !decay_has_unit) unit = Unit::samples;
  const MilestoneFinder finder{&extent, unit, rules};
  const auto run_end = finder.run_end();
  const auto end = shape_.end ? finder.find(*shape_.end, run_end) : run_end;
  const auto whole = shape_.end && shape_.end->unit != Unit::fraction ? end : run_end;
  const auto warmup = finder.find(shape_.warmup, whole);
  const auto decay_length = !shape_.decay_length ? warmup
                            : is(LrKind::stairs) ? finder.find_stair(*shape_.decay_length, whole)
                                                 : finder.find(*shape_.decay_length, whole);
  const bool needs_end =
      shape_.end || !(is(LrKind::constant) || is(LrKind::inverse_sqrt) || is(LrKind::stairs));

  const auto unknown = [&](const char* option, const Amount& amount) {
    return fmt::format("{}: {} is {}, but the length of {} is unknown; give it in updates, samples or tokens",
                       shape_.name, option, to_string(amount),
                       amount.unit == Unit::epochs ? "an epoch" : "the run");
  };
  if (shape_.end && !end) return unknown("the end", *shape_.end);
  if (needs_end && !end) {
    return fmt::format(
        "{}: the length of the run is unknown; give the schedule an end, as in .end = "
        "updates(1000), or the run a length that is known in advance",
        shape_.name);
  }
  if (!warmup) return unknown("the warmup", shape_.warmup);
  if (!decay_length) return unknown("the decay", *shape_.decay_length);
  if (is(LrKind::stable_decay) && decay_length->count > 0 && decay_length->unit != end->unit) {
    return fmt::format("{}: the decay is {}, but the end is not known in that unit; give it as a fraction",
                       shape_.name, to_string(*shape_.decay_length));
  }

  const auto rounded = [&](Milestone milestone) {
    milestone.count = is(LrKind::one_cycle) ? milestone.count - (milestone.unit == Unit::updates ? 1 : 0)
                                            : whole_count(milestone.count);
    return milestone;
  };
  milestones_.clear();
  for (const auto& amount : shape_.milestones) {
    const auto milestone = finder.find_stair(amount, whole);
    if (!milestone) return unknown("a milestone", amount);
    milestones_.push_back(rounded(*milestone));
  }
  end_ = needs_end ? std::optional(rounded(*end)) : std::nullopt;
  warmup_ = rounded(*warmup);
  decay_length_ = rounded(*decay_length);
  if (is(LrKind::inverse_sqrt) && decay_length_.count == 0) decay_length_.count = 10000;
  return {};
}

LOCKSTEP_INLINE bool LrCurve::counts(Unit unit) const {
  const auto uses = [&](const Milestone& milestone) { return milestone.unit == unit && milestone.count > 0; };
  return uses(warmup_) || uses(decay_length_) || (end_ && uses(*end_)) ||
         std::ranges::any_of(milestones_, uses);
}

LOCKSTEP_INLINE double LrCurve::rate(double peak, const ClockReading& applied,
                                     const ClockReading& at_warmup_end) const {
  if (shape_.model_size > 0) peak /= std::sqrt(static_cast<double>(shape_.model_size) * warmup_.count);
  if (is(LrKind::stairs)) peak *= std::pow(shape_.factor, stairs_passed(applied));
  const auto first = peak * shape_.warmup_from;
  if (warming_up(applied)) return std::lerp(first, peak, rise(applied));
  const auto last = std::min(peak, shape_.min_lr + peak * shape_.min_factor);
  if (is(LrKind::constant) || is(LrKind::stairs)) return peak;
  if (is(LrKind::one_cycle)) return cycle(peak, first, last, applied, at_warmup_end);
  if (!is(LrKind::inverse_sqrt)) return std::lerp(last, peak, decay(applied, at_warmup_end));
  if (end_ && end_->now(applied) > end_->count) return last;
  const auto since_warmup =
      std::max(0.0, decay_length_.now(applied) - warmup_end(decay_length_, at_warmup_end));
  return std::max(last, peak * std::sqrt(decay_length_.count / (decay_length_.count + since_warmup)));
}

LOCKSTEP_INLINE std::optional<double> LrCurve::momentum(const ClockReading& applied,
                                                        const ClockReading& at_warmup_end) const {
  if (!shape_.momentum) return std::nullopt;
  const auto [low, high] = *shape_.momentum;
  return warming_up(applied) ? std::lerp(high, low, rise(applied))
                             : cycle(low, high, high, applied, at_warmup_end);
}

LOCKSTEP_INLINE Unit LrCurve::preferred_unit(Unit otherwise) const {
  if (shape_.decay_length && shape_.decay_length->unit == Unit::epochs && !is(LrKind::stairs))
    return Unit::samples;
  for (const auto& amount : {shape_.decay_length, shape_.end, std::optional(shape_.warmup)}) {
    if (amount && amount->count > 0 && clock_unit(amount->unit)) {
      return *clock_unit(amount->unit);
    }
  }
  return otherwise;
}

LOCKSTEP_INLINE double LrCurve::warmup_end(const Milestone& other, const ClockReading& at_warmup_end) const {
  if (other.unit != warmup_.unit) return other.now(at_warmup_end);
  return warmup_.count + static_cast<double>(other.lead(at_warmup_end) - warmup_.lead(at_warmup_end));
}

LOCKSTEP_INLINE double LrCurve::rise(const ClockReading& applied) const {
  const auto progress = progress_between(0, warmup_.count, warmup_.now(applied));
  return shape_.warmup_curve == Curve::linear ? progress : fall(shape_.warmup_curve, 1 - progress);
}

LOCKSTEP_INLINE double LrCurve::decay(const ClockReading& applied, const ClockReading& at_warmup_end) const {
  const auto begin =
      is(LrKind::stable_decay) ? end_->count - decay_length_.count : warmup_end(*end_, at_warmup_end);
  const auto progress = progress_between(begin, end_->count, end_->now(applied));
  if (is(LrKind::polynomial)) return std::pow(1 - progress, shape_.power);
  if (is(LrKind::waves)) return fall(Curve::cosine, shape_.cycles * progress);
  return progress >= 1 ? 0 : fall(shape_.decay_curve, std::fmod(shape_.cycles * progress, 1));
}

LOCKSTEP_INLINE double LrCurve::stairs_passed(const ClockReading& applied) const {
  if (shape_.decay_length) return std::floor(decay_length_.now(applied) / decay_length_.count);
  return static_cast<double>(std::ranges::count_if(
      milestones_, [&](const Milestone& milestone) { return milestone.now(applied) >= milestone.count; }));
}

LOCKSTEP_INLINE double LrCurve::cycle(double top, double first, double last, const ClockReading& applied,
                                      const ClockReading& at_warmup_end) const {
  const auto turn = warmup_end(*end_, at_warmup_end);
  const auto now = std::min(end_->now(applied), end_->count);
  const auto descend = [&](double from, double to, double begin, double end) {
    return std::lerp(to, from, fall(shape_.decay_curve, progress_between(begin, end, now)));
  };
  if (now <= turn) return top;
  if (!shape_.three_phase) return descend(top, last, turn, end_->count);
  return now <= 2 * turn ? descend(top, first, turn, 2 * turn) : descend(first, last, 2 * turn, end_->count);
}

}  // namespace lockstep::detail
