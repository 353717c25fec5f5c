// A library that takes the place of CUDA's runtime and driver, cuBLAS and NCCL under PyTorch's CUDA wheel. It
// reports four H100s whose memory is the host's. It copies and launches nothing else, so no number is
// computed.
#pragma once

#include <cstddef>
#include <string>
#include <vector>

namespace null_runtime {

/// A launch, an allocation, or a call to NCCL.
struct Call {
  std::string name;
  int device = 0;          ///< The calling thread's.
  int stream_device = -1;  ///< Negative for the default stream.
  int stream_priority = 0;
  int peer = -1;
  std::size_t count = 0;
};

/// Those of this process, in order.
std::vector<Call> calls();

/// From now on NCCL has an asynchronous error, and no stream ends until a communicator is aborted.
void break_nccl();

/// From now on the making of a communicator never ends.
void stall_nccl_start();

// Within the library.

void record(const char* name, const void* stream, int peer = -1, std::size_t count = 0);
bool streams_are_stuck();

}  // namespace null_runtime
