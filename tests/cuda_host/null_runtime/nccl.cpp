// NCCL with no peers. Only an all-gather moves data: it takes every rank to have sent what this one has.
#include "null_runtime.hpp"

#include <nccl.h>
#include <unistd.h>

#include <atomic>
#include <cstring>

struct ncclComm {  // NOLINT(readability-identifier-naming)
  int rank;
  int ranks;
};

namespace null_runtime {
namespace {

std::atomic<bool> is_broken = false, is_aborted = false, stalls_at_start = false;

ncclResult_t recorded(const char* name, cudaStream_t stream, std::size_t count, int peer = -1) {
  record(name, stream, peer, count);
  return ncclSuccess;
}

}  // namespace

void break_nccl() { is_broken = true; }
void stall_nccl_start() { stalls_at_start = true; }
bool streams_are_stuck() { return is_broken && !is_aborted; }

}  // namespace null_runtime

using namespace null_runtime;

ncclResult_t ncclGetUniqueId(ncclUniqueId* id) {
  std::memset(id, 1, sizeof *id);
  return ncclSuccess;
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t* comm, int ranks, ncclUniqueId, int rank, ncclConfig_t*) {
  while (stalls_at_start) ::pause();
  *comm = new ncclComm{rank, ranks};
  return recorded("ncclCommInitRank", nullptr, ranks);
}

ncclResult_t ncclCommCount(ncclComm_t comm, int* count) {
  *count = comm->ranks;
  return ncclSuccess;
}

ncclResult_t ncclCommUserRank(ncclComm_t comm, int* rank) {
  *rank = comm->rank;
  return ncclSuccess;
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t, ncclResult_t* error) {
  *error = is_broken ? ncclRemoteError : ncclSuccess;
  return ncclSuccess;
}

const char* ncclGetLastError(ncclComm_t) { return is_broken ? "injected by the null runtime" : ""; }

ncclResult_t ncclCommAbort(ncclComm_t) {
  is_aborted = true;
  return ncclSuccess;
}

ncclResult_t ncclAllGather(const void* in, void* out, std::size_t count, ncclDataType_t type, ncclComm_t comm,
                           cudaStream_t stream) {
  if (type != ncclUint8) return ncclInvalidArgument;
  for (int rank = 0; rank < comm->ranks; ++rank)
    std::memmove(static_cast<char*>(out) + rank * count, in, count);
  return recorded("ncclAllGather", stream, count);
}

ncclResult_t ncclAllReduce(const void*, void*, std::size_t count, ncclDataType_t, ncclRedOp_t, ncclComm_t,
                           cudaStream_t stream) {
  return recorded("ncclAllReduce", stream, count);
}

ncclResult_t ncclSend(const void*, std::size_t count, ncclDataType_t, int peer, ncclComm_t,
                      cudaStream_t stream) {
  return recorded("ncclSend", stream, count, peer);
}

ncclResult_t ncclRecv(void*, std::size_t count, ncclDataType_t, int peer, ncclComm_t, cudaStream_t stream) {
  return recorded("ncclRecv", stream, count, peer);
}
