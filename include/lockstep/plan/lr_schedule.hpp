// The learning rate schedules. The peak is each parameter group's own rate. A schedule with no `end` ends
// where the run does, and every schedule keeps its last rate from there on.
#pragma once

#include <lockstep/core/better.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <optional>
#include <vector>

namespace lockstep {

/// How a rate falls from 1 to 0 as p goes from 0 to 1. A warmup is its mirror image.
enum class Curve {
  linear,          ///< 1 - p
  cosine,          ///< (1 + cos(pi p)) / 2
  one_minus_sqrt,  ///< 1 - sqrt(p)
  exponential,     ///< 2^(1 - p) - 1
};

struct MomentumRange {
  double low = 0.85;  ///< At the peak rate.
  double high = 0.95;
};

namespace detail {

enum class LrKind { constant, polynomial, restarts, waves, inverse_sqrt, stable_decay, one_cycle, stairs };

struct LrShape {
  const char* name = "";
  LrKind kind = LrKind::constant;
  Amount warmup = updates(0);
  std::optional<Amount> end{};
  std::optional<Amount> decay_length{};  ///< The length of the decay, its timescale, or that of a stair.
  double min_lr = 0;
  double min_factor = 0;
  double warmup_from = 0;
  Curve warmup_curve = Curve::linear;
  Curve decay_curve = Curve::cosine;
  double cycles = 1;
  double power = 1;
  std::int64_t model_size = 0;  ///< Above 0 for Noam.
  bool three_phase = false;
  std::optional<MomentumRange> momentum{};
  double factor = 1;  ///< From one stair to the next.
  std::vector<Amount> milestones{};
};

inline const LrShape& validated_shape(const LrShape& shape) {
  const auto check = [&](const char* option, const Amount& amount, bool may_be_zero) {
    const auto value = amount.unit == Unit::fraction ? amount.fraction : static_cast<double>(amount.count);
    require((may_be_zero ? value >= 0 : value > 0) && amount.fraction <= 1,
            "{}: {} is {}; give {}, and no fraction above 1", shape.name, option, to_string(amount),
            may_be_zero ? "0 or more" : "more than 0");
  };
  const bool stable = shape.kind == LrKind::stable_decay;
  check("warmup", shape.warmup, true);
  if (shape.end) check("end", *shape.end, false);
  if (shape.decay_length)
    check(stable                         ? "decay"
          : shape.kind == LrKind::stairs ? "every"
                                         : "timescale",
          *shape.decay_length, stable);
  for (const auto& milestone : shape.milestones) check("a milestone", milestone, true);
  require(shape.factor > 0 && shape.factor <= 1, "{}: factor is {}; give more than 0, and 1 at most",
          shape.name, shape.factor);
  require(shape.min_lr >= 0, "{}: min_lr is {}; give 0 or more", shape.name, shape.min_lr);
  require(shape.min_factor >= 0 && shape.min_factor <= 1, "{}: min_factor is {}; give 0 to 1", shape.name,
          shape.min_factor);
  require(shape.min_lr == 0 || shape.min_factor == 0, "{}: min_lr is {} and min_factor is {}; give one",
          shape.name, shape.min_lr, shape.min_factor);
  require(shape.warmup_from >= 0 && shape.warmup_from <= 1, "{}: warmup_from is {}; give 0 to 1", shape.name,
          shape.warmup_from);
  if (shape.end && shape.end->unit == shape.warmup.unit) {
    require(shape.warmup.count < shape.end->count || shape.warmup.fraction < shape.end->fraction,
            "{}: the warmup is {} and the end {}; end after the warmup", shape.name, to_string(shape.warmup),
            to_string(*shape.end));
  }
  return shape;
}

}  // namespace detail

/// What the optimizer has applied, across all ranks. A skipped step is not in it.
struct AppliedWork {
  std::int64_t updates = 0;
  std::int64_t samples = 0;
  std::int64_t tokens = 0;

  void fields(auto&& field) {
    field("updates", updates);
    field("samples", samples);
    field("tokens", tokens);
  }
  bool operator==(const AppliedWork&) const = default;
};

namespace detail {

class ScheduleClock;

}  // namespace detail

/// What `cosine()` and its siblings return. Give it to a ProcessAwareScheduler.
class LrSchedule {
 public:
  explicit LrSchedule(const detail::LrShape& shape) : shape_(detail::validated_shape(shape)) {}

 private:
  friend class detail::ScheduleClock;

  detail::LrShape shape_;
};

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

struct StepDecayOptions {
  Amount warmup = updates(0);
  Amount every = epochs(1);
  double factor = 0.1;
};

struct MultiStepDecayOptions {
  Amount warmup = updates(0);
  std::vector<Amount> milestones{};
  double factor = 0.1;
};

struct ExponentialDecayOptions {
  Amount warmup = updates(0);
  Amount every = epochs(1);
  double factor = 0;  ///< Required.
};

LrSchedule constant(const ConstantOptions& options = {});

LrSchedule linear(const LinearOptions& options = {});

LrSchedule cosine(const CosineOptions& options = {});

LrSchedule polynomial(const PolynomialOptions& options = {});

LrSchedule inverse_sqrt(const InverseSqrtOptions& options = {});

/// The rate of "Attention Is All You Need", times the optimizer's own, which is 1 in the paper.
LrSchedule noam(const NoamOptions& options = {});

LrSchedule warmup_stable_decay(const WarmupStableDecayOptions& options = {});

/// As in PyTorch, the last update of the warmup uses the peak, and the last of all uses the final rate.
LrSchedule one_cycle(const OneCycleOptions& options = {});

/// PyTorch's StepLR, MultiStepLR and ExponentialLR. They count from the start of the run, warmup included.
LrSchedule step_decay(const StepDecayOptions& options = {});
LrSchedule multi_step_decay(const MultiStepDecayOptions& options);
LrSchedule exponential_decay(const ExponentialDecayOptions& options);

enum class Threshold { relative, absolute };

struct PlateauOptions {
  Amount warmup = updates(0);
  Better better = Better::lower;
  double factor = 0.1;
  std::int64_t patience = 10;  ///< Reports without improvement before a reduction.
  double threshold = 1e-4;     ///< The least change that counts as an improvement.
  Threshold threshold_kind = Threshold::relative;
  std::int64_t cooldown = 0;  ///< Reports after a reduction that do not count towards `patience`.
  double min_lr = 0;
};

/// What `reduce_on_plateau` returns.
struct PlateauSchedule {
  PlateauOptions options{};
};

/// Multiplies the rate by a factor when the metric given to `ProcessAwareScheduler::report` stops improving.
inline PlateauSchedule reduce_on_plateau(const PlateauOptions& options = {}) { return {options}; }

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
  accumulating,  ///< The work will count when the update is applied.
  skipped,       ///< The update was dropped, with what had accumulated for it.
};

struct SchedulerOptions {
  Layout layout{};
  LrClock clock = LrClock::updates;
  /// The length of the run, for a schedule with no end of its own. `set_extent` can give it later.
  std::optional<RunExtent> extent{};
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/plan/lr_schedule_inl.hpp>
#endif
