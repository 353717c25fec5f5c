#pragma once

namespace simulator {

/// Has lockstep take, for NCCL, a backend that moves its data over Gloo on loopback but behaves as NCCL does:
/// - the first use of each kind of collective blocks until the peers have come;
/// - `wait` orders the current stream, and blocks nobody;
/// - a work with an error counts as completed, though its kernel goes on waiting, and asking can throw;
/// - an abort ends the waiting kernels with garbage, and then waits for those of other communicators;
/// - `shutdown` waits for all kernels, and blocks every query meanwhile;
/// - two ranks on one device are refused, unless NCCL_HOSTID tells them apart.
/// Ranks that launch in different orders, even on different communicators, are a fault.
void stand_in_for_nccl();

}  // namespace simulator
