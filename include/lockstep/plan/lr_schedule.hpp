#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/plan/lr_curve.hpp>

#include <cstdint>
#include <optional>

// The learning rate schedules. The peak is each parameter group's own rate. A schedule with no `end` ends
// where the run does, and every schedule keeps its last rate from there on.

namespace lockstep {

struct ConstantOptions {
  Amount warmup = updates(0);
  double warmup_from = 0;  ///< The first rate, as a factor of the peak.
};

struct LinearOptions {
  Amount warmup = updates(0);
  std::optional<Amount> end{};
  double min_lr = 0;      ///< The last rate,
  double min_factor = 0;  ///< or the same as a factor of the peak.
  double warmup_from = 0;
};

/// How a cosine gets back to the peak for its next descent.
enum class Restart { hard, smooth };

struct CosineOptions {
  Amount warmup = updates(0);
  std::optional<Amount> end{};
  double min_lr = 0;
  double min_factor = 0;
  double warmup_from = 0;
  double cycles = 1;  ///< Half waves. With smooth restarts, every second one climbs.
  Restart restart = Restart::hard;
};

struct PolynomialOptions {
  Amount warmup = updates(0);
  std::optional<Amount> end{};
  double min_lr = 0;
  double min_factor = 0;
  double warmup_from = 0;
  double power = 1;
};

struct InverseSqrtOptions {
  Amount warmup = updates(0);
  std::optional<Amount> end{};  ///< Past it the rate is the minimum. Without it the decay goes on.
  double min_lr = 0;
  double min_factor = 0;
  double warmup_from = 0;
  std::optional<Amount> timescale{};  ///< By default the warmup, or 10000 if there is none.
};

struct NoamOptions {
  std::int64_t model_size = 512;
  Amount warmup = updates(4000);
};

struct WarmupStableDecayOptions {
  Amount warmup = updates(0);
  Amount decay = fraction(0.1);  ///< How long the decay lasts.
  std::optional<Amount> end{};
  double min_lr = 0;
  double min_factor = 0;
  double warmup_from = 0;
  Curve warmup_curve = Curve::linear;
  Curve decay_curve = Curve::cosine;
};

struct OneCycleOptions {
  Amount warmup = fraction(0.3);
  std::optional<Amount> end{};
  double start_divisor = 25;   ///< The first rate is the peak over this.
  double final_divisor = 1e4;  ///< The last rate is the first over this.
  Curve curve = Curve::cosine;
  bool three_phase = false;  ///< Falls back to the first rate as fast as it rose, then goes on to the last.
  std::optional<MomentumRange> momentum = MomentumRange{};  ///< None leaves momentum alone.
};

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

inline LrSchedule constant(const ConstantOptions& options = {}) {
  return LrSchedule({.name = "constant", .warmup = options.warmup, .warmup_from = options.warmup_from});
}

inline LrSchedule linear(const LinearOptions& options = {}) {
  return LrSchedule(detail::decay_shape("linear", detail::LrKind::polynomial, options));
}

inline LrSchedule cosine(const CosineOptions& options = {}) {
  detail::require_positive("cosine", "cycles", options.cycles);
  const auto kind = options.restart == Restart::hard ? detail::LrKind::restarts : detail::LrKind::waves;
  auto shape = detail::decay_shape("cosine", kind, options);
  shape.cycles = options.cycles;
  return LrSchedule(shape);
}

inline LrSchedule polynomial(const PolynomialOptions& options = {}) {
  detail::require_positive("polynomial", "power", options.power);
  auto shape = detail::decay_shape("polynomial", detail::LrKind::polynomial, options);
  shape.power = options.power;
  return LrSchedule(shape);
}

inline LrSchedule inverse_sqrt(const InverseSqrtOptions& options = {}) {
  auto shape = detail::decay_shape("inverse_sqrt", detail::LrKind::inverse_sqrt, options);
  shape.span = options.timescale;
  return LrSchedule(shape);
}

/// The rate of "Attention Is All You Need", times the optimizer's own, which is 1 in the paper.
inline LrSchedule noam(const NoamOptions& options = {}) {
  detail::require_positive("noam", "model_size", static_cast<double>(options.model_size));
  detail::require_positive("noam", "warmup",
                           static_cast<double>(options.warmup.count) + options.warmup.fraction);
  return LrSchedule({.name = "noam",
                     .kind = detail::LrKind::inverse_sqrt,
                     .warmup = options.warmup,
                     .model_size = options.model_size});
}

inline LrSchedule warmup_stable_decay(const WarmupStableDecayOptions& options = {}) {
  auto shape = detail::decay_shape("warmup_stable_decay", detail::LrKind::stable_decay, options);
  shape.span = options.decay;
  shape.warmup_curve = options.warmup_curve;
  shape.decay_curve = options.decay_curve;
  return LrSchedule(shape);
}

/// As in PyTorch, the last update of the warmup uses the peak, and the last of all uses the final rate.
inline LrSchedule one_cycle(const OneCycleOptions& options = {}) {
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
