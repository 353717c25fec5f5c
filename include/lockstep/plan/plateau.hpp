#pragma once

#include <lockstep/core/better.hpp>
#include <lockstep/core/units.hpp>

#include <cstdint>

namespace lockstep {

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

}  // namespace lockstep
