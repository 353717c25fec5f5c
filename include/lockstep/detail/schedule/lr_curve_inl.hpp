#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/schedule/lr_curve.hpp>
#include <lockstep/detail/schedule/lr_shape.hpp>
#include <lockstep/detail/schedule/milestone.hpp>
#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/curve.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <optional>
#include <string>

namespace lockstep::detail {

LOCKSTEP_INLINE std::string LrCurve::resolve(const RunExtent& extent, double ticks_per_update) {
  auto unit = preferred_unit(extent.unit);
  // A decay of so many updates must be counted back from an end in updates.
  const bool decay_has_unit = shape_.decay_length && clock_unit(shape_.decay_length->unit);
  if (extent.by_samples && unit == Unit::updates && !decay_has_unit) unit = Unit::samples;
  const MilestoneFinder finder{&extent, unit, ticks_per_update};
  const auto run_end = finder.run_end();
  const auto end = shape_.end ? finder.find(*shape_.end, run_end) : run_end;
  const auto whole = shape_.end && shape_.end->unit != Unit::fraction ? end : run_end;
  const auto warmup = finder.find(shape_.warmup, whole);
  const auto decay_length = shape_.decay_length ? finder.find(*shape_.decay_length, whole) : warmup;
  const bool needs_end = shape_.end || !(is(LrKind::constant) || is(LrKind::inverse_sqrt));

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
    if (!is(LrKind::one_cycle)) return Milestone{milestone.unit, whole_count(milestone.count)};
    return Milestone{milestone.unit, milestone.count - (milestone.unit == Unit::updates ? 1 : 0)};
  };
  end_ = needs_end ? std::optional(rounded(*end)) : std::nullopt;
  warmup_ = rounded(*warmup);
  decay_length_ = rounded(*decay_length);
  if (is(LrKind::inverse_sqrt) && decay_length_.count == 0) decay_length_.count = 10000;
  return {};
}

LOCKSTEP_INLINE bool LrCurve::counts(Unit unit) const {
  const auto uses = [&](const Milestone& milestone) { return milestone.unit == unit && milestone.count > 0; };
  return uses(warmup_) || uses(decay_length_) || (end_ && uses(*end_));
}

LOCKSTEP_INLINE double LrCurve::rate(double peak, const AppliedWork& applied,
                                     const AppliedWork& at_warmup_end) const {
  if (shape_.model_size > 0) peak /= std::sqrt(static_cast<double>(shape_.model_size) * warmup_.count);
  const auto first = peak * shape_.warmup_from;
  if (warming_up(applied)) return std::lerp(first, peak, rise(applied));
  const auto last = std::min(peak, shape_.min_lr + peak * shape_.min_factor);
  if (is(LrKind::constant)) return peak;
  if (is(LrKind::one_cycle)) return cycle(peak, first, last, applied, at_warmup_end);
  if (!is(LrKind::inverse_sqrt)) return std::lerp(last, peak, decay(applied, at_warmup_end));
  if (end_ && end_->now(applied) > end_->count) return last;
  const auto since_warmup =
      std::max(0.0, decay_length_.now(applied) - warmup_end(decay_length_, at_warmup_end));
  return std::max(last, peak * std::sqrt(decay_length_.count / (decay_length_.count + since_warmup)));
}

LOCKSTEP_INLINE std::optional<double> LrCurve::momentum(const AppliedWork& applied,
                                                        const AppliedWork& at_warmup_end) const {
  if (!shape_.momentum) return std::nullopt;
  const auto [low, high] = *shape_.momentum;
  return warming_up(applied) ? std::lerp(high, low, rise(applied))
                             : cycle(low, high, high, applied, at_warmup_end);
}

LOCKSTEP_INLINE Unit LrCurve::preferred_unit(Unit otherwise) const {
  if (shape_.decay_length && shape_.decay_length->unit == Unit::epochs) return Unit::samples;
  for (const auto& amount : {shape_.decay_length, shape_.end, std::optional(shape_.warmup)}) {
    if (amount && amount->count > 0 && clock_unit(amount->unit)) {
      return *clock_unit(amount->unit);
    }
  }
  return otherwise;
}

LOCKSTEP_INLINE double LrCurve::warmup_end(const Milestone& other, const AppliedWork& at_warmup_end) const {
  return other.unit == warmup_.unit ? warmup_.count : other.now(at_warmup_end);
}

LOCKSTEP_INLINE double LrCurve::rise(const AppliedWork& applied) const {
  const auto progress = progress_between(0, warmup_.count, warmup_.now(applied));
  return shape_.warmup_curve == Curve::linear ? progress : fall(shape_.warmup_curve, 1 - progress);
}

LOCKSTEP_INLINE double LrCurve::decay(const AppliedWork& applied, const AppliedWork& at_warmup_end) const {
  const auto begin =
      is(LrKind::stable_decay) ? end_->count - decay_length_.count : warmup_end(*end_, at_warmup_end);
  const auto progress = progress_between(begin, end_->count, end_->now(applied));
  if (is(LrKind::polynomial)) return std::pow(1 - progress, shape_.power);
  if (is(LrKind::waves)) return fall(Curve::cosine, shape_.cycles * progress);
  return progress >= 1 ? 0 : fall(shape_.decay_curve, std::fmod(shape_.cycles * progress, 1));
}

LOCKSTEP_INLINE double LrCurve::cycle(double top, double first, double last, const AppliedWork& applied,
                                      const AppliedWork& at_warmup_end) const {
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
