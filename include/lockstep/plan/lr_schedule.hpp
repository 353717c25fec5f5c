#pragma once

// The learning rate schedules. The peak is each parameter group's own rate. A schedule with no `end` ends
// where the run does, and every schedule keeps its last rate from there on.

#include <lockstep/core/units.hpp>
#include <lockstep/detail/schedule/lr_shape.hpp>
#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/curve.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <optional>

namespace lockstep {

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

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/schedule/lr_schedule_inl.hpp>
#endif
