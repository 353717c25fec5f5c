#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <optional>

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

}  // namespace lockstep
