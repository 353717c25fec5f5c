#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/launch_options.hpp>
#include <lockstep/detail/launch/launch_body.hpp>

#include <type_traits>

namespace lockstep {

/// Runs `body` on every rank of the job, and returns the status that `main` should return.
///
/// Under torchrun, mpiexec, srun or the like, this process is one of their ranks. Otherwise, for `nproc`
/// above 1, it starts the program again that many times and waits, so whatever precedes the call runs in each
/// of them. An exception that leaves the body is printed, and ends all ranks. Call this once, from `main`.
template <detail::LaunchBody Body>
[[nodiscard]] int launch(int argc, char** argv, const LaunchOptions& options, Body&& body) {
  return detail::launch_body(argc, argv, options, [&](Group& group) {
    if constexpr (std::is_void_v<std::invoke_result_t<Body&, Group&>>) {
      body(group);
      return 0;
    } else {
      return body(group);
    }
  });
}

}  // namespace lockstep
