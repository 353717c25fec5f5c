#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/detail/schedule/lr_shape.hpp>
#include <lockstep/detail/schedule/milestone.hpp>
#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/curve.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cmath>
#include <numbers>
#include <optional>
#include <string>

namespace lockstep::detail {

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
  std::string resolve(const RunExtent& extent, double ticks_per_update);

  bool counts(Unit unit) const;

  bool warming_up(const AppliedWork& applied) const { return warmup_.now(applied) < warmup_.count; }

  double rate(double peak, const AppliedWork& applied, const AppliedWork& at_warmup_end) const;
  std::optional<double> momentum(const AppliedWork& applied, const AppliedWork& at_warmup_end) const;

 private:
  bool is(LrKind kind) const { return shape_.kind == kind; }

  /// The unit that the schedule's own amounts ask for.
  Unit preferred_unit(Unit otherwise) const;

  /// The end of the warmup, in the unit of `other`.
  double warmup_end(const Milestone& other, const AppliedWork& at_warmup_end) const;

  double rise(const AppliedWork& applied) const;

  /// From 1 at the peak to 0 at the minimum.
  double decay(const AppliedWork& applied, const AppliedWork& at_warmup_end) const;

  double cycle(double top, double first, double last, const AppliedWork& applied,
               const AppliedWork& at_warmup_end) const;

  LrShape shape_;
  Milestone warmup_;
  Milestone decay_length_;
  std::optional<Milestone> end_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/schedule/lr_curve_inl.hpp>
#endif
