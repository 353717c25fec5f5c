#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/plan/lr_schedule.hpp>

#include <cmath>

namespace lockstep {
namespace detail {

template <class Options>
LrShape decay_shape(const char* name, LrKind kind, const Options& options) {
  return {.name = name,
          .kind = kind,
          .warmup = options.warmup,
          .end = options.end,
          .min_lr = options.min_lr,
          .min_factor = options.min_factor,
          .warmup_from = options.warmup_from};
}

inline void require_positive(const char* who, const char* option, double value) {
  require(value > 0 && std::isfinite(value), "{}: {} is {}; give a number above 0", who, option, value);
}

}  // namespace detail

LOCKSTEP_INLINE LrSchedule constant(const ConstantOptions& options) {
  return LrSchedule({.name = "constant", .warmup = options.warmup, .warmup_from = options.warmup_from});
}

LOCKSTEP_INLINE LrSchedule linear(const LinearOptions& options) {
  return LrSchedule(detail::decay_shape("linear", detail::LrKind::polynomial, options));
}

LOCKSTEP_INLINE LrSchedule cosine(const CosineOptions& options) {
  detail::require_positive("cosine", "cycles", options.cycles);
  const auto kind = options.restart == Restart::hard ? detail::LrKind::restarts : detail::LrKind::waves;
  auto shape = detail::decay_shape("cosine", kind, options);
  shape.cycles = options.cycles;
  return LrSchedule(shape);
}

LOCKSTEP_INLINE LrSchedule polynomial(const PolynomialOptions& options) {
  detail::require_positive("polynomial", "power", options.power);
  auto shape = detail::decay_shape("polynomial", detail::LrKind::polynomial, options);
  shape.power = options.power;
  return LrSchedule(shape);
}

LOCKSTEP_INLINE LrSchedule inverse_sqrt(const InverseSqrtOptions& options) {
  auto shape = detail::decay_shape("inverse_sqrt", detail::LrKind::inverse_sqrt, options);
  shape.decay_length = options.timescale;
  return LrSchedule(shape);
}

LOCKSTEP_INLINE LrSchedule noam(const NoamOptions& options) {
  detail::require_positive("noam", "model_size", static_cast<double>(options.model_size));
  detail::require_positive("noam", "warmup",
                           static_cast<double>(options.warmup.count) + options.warmup.fraction);
  return LrSchedule({.name = "noam",
                     .kind = detail::LrKind::inverse_sqrt,
                     .warmup = options.warmup,
                     .model_size = options.model_size});
}

LOCKSTEP_INLINE LrSchedule warmup_stable_decay(const WarmupStableDecayOptions& options) {
  auto shape = detail::decay_shape("warmup_stable_decay", detail::LrKind::stable_decay, options);
  shape.decay_length = options.decay;
  shape.warmup_curve = options.warmup_curve;
  shape.decay_curve = options.decay_curve;
  return LrSchedule(shape);
}

LOCKSTEP_INLINE LrSchedule step_decay(const StepDecayOptions& options) {
  return LrSchedule({.name = "step_decay",
                     .kind = detail::LrKind::stairs,
                     .warmup = options.warmup,
                     .decay_length = options.every,
                     .factor = options.factor});
}

LOCKSTEP_INLINE LrSchedule multi_step_decay(const MultiStepDecayOptions& options) {
  detail::require(!options.milestones.empty(), "multi_step_decay: there are no milestones; give 1 or more");
  return LrSchedule({.name = "multi_step_decay",
                     .kind = detail::LrKind::stairs,
                     .warmup = options.warmup,
                     .factor = options.factor,
                     .milestones = options.milestones});
}

LOCKSTEP_INLINE LrSchedule exponential_decay(const ExponentialDecayOptions& options) {
  return LrSchedule({.name = "exponential_decay",
                     .kind = detail::LrKind::stairs,
                     .warmup = options.warmup,
                     .decay_length = options.every,
                     .factor = options.factor});
}

LOCKSTEP_INLINE LrSchedule one_cycle(const OneCycleOptions& options) {
  detail::require_positive("one_cycle", "final_divisor", options.final_divisor);
  detail::require(options.start_divisor >= 1, "one_cycle: start_divisor is {}; give 1 or more",
                  options.start_divisor);
  if (const auto& range = options.momentum) {
    detail::require(range->low >= 0 && range->low <= range->high && range->high < 1,
                    "one_cycle: momentum goes from {} to {}; give 0 <= low <= high < 1", range->low,
                    range->high);
  }
  return LrSchedule({.name = "one_cycle",
                     .kind = detail::LrKind::one_cycle,
                     .warmup = options.warmup,
                     .end = options.end,
                     .min_factor = 1 / options.start_divisor / options.final_divisor,
                     .warmup_from = 1 / options.start_divisor,
                     .warmup_curve = options.curve,
                     .decay_curve = options.curve,
                     .three_phase = options.three_phase,
                     .momentum = options.momentum});
}

}  // namespace lockstep
