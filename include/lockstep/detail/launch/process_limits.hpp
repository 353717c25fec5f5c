#pragma once

#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/launch/environment.hpp>

#include <malloc.h>
#include <sys/resource.h>

#include <algorithm>

namespace lockstep::detail {

/// Gloo connects every pair of ranks on each channel, rank 0 serves the store, and the usual soft limit is
/// 1024 files.
inline void make_room_for_sockets(const Membership& member) {
  const auto needed = 3 * static_cast<rlim_t>(member.size) + 64;
  const auto wanted = needed + 1024;
  rlimit limit{};
  if (::getrlimit(RLIMIT_NOFILE, &limit) != 0 || limit.rlim_cur >= wanted) return;
  limit.rlim_cur = std::min(wanted, limit.rlim_max);
  ::setrlimit(RLIMIT_NOFILE, &limit);
  if (limit.rlim_cur < needed && member.rank == 0)
    warn("{} ranks can take {} open files each, but the hard limit is {}; raise it (ulimit -Hn)", member.size,
         needed, limit.rlim_max);
}

/// Every backward frees its activations. By default glibc hands them back to the system, and the next
/// forward takes a page fault for every 4 KiB of them.
inline void keep_freed_memory() {
#ifdef __GLIBC__
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);  // The most that it accepts.
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

}  // namespace lockstep::detail
