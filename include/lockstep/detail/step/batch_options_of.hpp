#pragma once

#include <lockstep/data/batch_options.hpp>
#include <lockstep/run/options.hpp>

namespace lockstep::detail {

inline BatchOptions batch_options_of(const RunOptions& options) {
  return {.seed = options.seed,
          .batch = options.batch,
          .micro_batch = options.micro_batch,
          .epoch_end = options.epoch_end,
          .max_steps_per_epoch = options.max_steps_per_epoch,
          .loader = options.loader,
          .max_ranks = options.max_ranks};
}

}  // namespace lockstep::detail
