// A simulated CUDA device inside a CPU-only LibTorch, with a stand-in for NCCL. A program that links it has
// as many devices as LOCKSTEP_SIMULATED_GPUS says, and without that variable is left as it is.
#pragma once

#include <cstddef>
#include <cstdint>
#include <map>
#include <string>

namespace simulator {

/// The exit status of a process in which the simulator has found a fault, after it has said which. It does
/// not throw, so that no `catch` can hide one.
inline constexpr int fault_status = 70;

/// What this process has asked of its devices so far.
struct Counts {
  std::map<std::string, std::int64_t> launches_by_operator{};
  std::int64_t launches = 0;  ///< Kernels and copies. A batched operator on its fast path is one.
  std::int64_t host_waits = 0;
  std::int64_t collectives = 0;
  std::int64_t streams_taken = 0;
};

Counts counts();

/// From now on, an allocation that would take the memory in use beyond `bytes` more than now throws.
void limit_memory(std::size_t bytes);

/// A sticky error, as after a device-side assert: from now on, whatever talks to a device throws.
void break_device();

enum class NcclFault {
  none,
  /// The collective never ends, until its communicator is aborted. It then leaves garbage.
  stall,
  /// The same, but its work has an error, and so counts as completed.
  network_error,
  /// The same as `stall`, and asking any work whether it is completed blocks.
  blocked_queries,
};

/// Befalls this rank's next collective of that kind: all_reduce, broadcast, all_gather or all_to_all.
void inject(NcclFault fault, const std::string& kind);

}  // namespace simulator
