#pragma once

#include <lockstep/detail/base/range.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>

namespace lockstep::detail {

/// A step, and this rank's part in it.
struct StepShare {
  PlannedStep plan{};              ///< Its size counts the real samples of all ranks.
  std::int64_t micro_batches = 0;  ///< Of all ranks.
  Range own{};                     ///< This rank's micro-batches.
                                   /// How many of those have samples: fewer once its own data runs out.
  std::int64_t local_micro_batches = 0;
  std::int64_t local_samples = 0;
  std::int64_t left_unused = 0;  ///< Samples that the epoch leaves, if it ends here and they are known.
};

}  // namespace lockstep::detail
