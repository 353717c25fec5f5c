#pragma once

#include <cstdint>

namespace lockstep {

/// How gradients travel. Under full determinism neither option changes a bit of the result.
struct ReductionOptions {
  /// Sends finished buckets while the last backward still runs. Needs one backward to reach a parameter
  /// once, which a backward started inside another (activation checkpointing) may not do.
  bool overlap = true;
  std::int64_t bucket_bytes = std::int64_t{16} << 20;
};

}  // namespace lockstep
