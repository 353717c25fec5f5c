#pragma once

#include <lockstep/random/seed.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

struct DeterminismOptions {
  /// Compute threads. Their number changes the order of sums, and so the bits.
  int threads = 1;
  /// An operator with no deterministic form warns, where it would throw.
  bool warn_only = false;
  /// Sets CUDA_LAUNCH_BLOCKING, which on current CUDA only costs speed.
  bool cuda_launch_blocking = false;
  /// `torch::empty` holds NaN, so that reading it by mistake repeats too.
  bool fill_uninitialized_memory = true;
  /// Calls `set_seed`.
  std::optional<std::uint64_t> seed{};
};

/// Makes LibTorch's kernels repeat bit for bit, in the whole process. Call it before any computation.
/// Warns of each setting that may have come too late to take effect, and returns them.
std::vector<std::string> enable_full_determinism(const DeterminismOptions& options = {});

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/random/determinism_inl.hpp>
#endif
