#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>

#include <atomic>
#include <cstdlib>
#include <string_view>

namespace lockstep::detail {

/// The ranks of the job that this process has joined. 0 outside one.
inline std::atomic<int> joined_job_size = 0;

/// A program with collectives of its own is known by the variables of its launcher.
inline int job_size() {
  if (const int joined = joined_job_size; joined > 0) return joined;
  const char* size = std::getenv("WORLD_SIZE");
  return size != nullptr && std::getenv("RANK") != nullptr ? static_cast<int>(std::strtol(size, nullptr, 10))
                                                           : 1;
}

/// Refuses to give every rank of a job the same data, merely because the program has not said who it is.
inline void require_stated(
    const Layout& layout, std::string_view who,
    std::string_view remedy = "set layout to group.layout(), or to Layout() for one rank alone") {
  if (layout.is_stated || layout.world_size > 1) return;
  require(job_size() <= 1, "{}: the job has {} ranks, and each would take the same samples; {}", who,
          job_size(), remedy);
}

}  // namespace lockstep::detail
