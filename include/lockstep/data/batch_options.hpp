#pragma once

#include <lockstep/data/loader_options.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <optional>

namespace lockstep {

/// The options of `Run` that decide the batches, with the same meanings.
struct BatchOptions {
  std::uint64_t seed = 0;
  BatchSchedule batch = 1;                    ///< Samples in a step, over all ranks.
  std::optional<std::int64_t> micro_batch{};  ///< Left out: the largest batch, shared evenly among the ranks.
  EpochEnd epoch_end = EpochEnd::short_step;
  std::optional<std::int64_t> max_steps_per_epoch{};
  LoaderOptions loader{};
  std::optional<int> max_ranks{};
};

}  // namespace lockstep
