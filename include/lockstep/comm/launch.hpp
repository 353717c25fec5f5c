#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>

#include <concepts>
#include <functional>
#include <type_traits>

namespace lockstep {
namespace detail {

template <class Body>
concept LaunchBody =
    std::invocable<Body&, Group&> && (std::is_void_v<std::invoke_result_t<Body&, Group&>> ||
                                      std::same_as<std::invoke_result_t<Body&, Group&>, int>);

using RankBody = std::function<int(Group&)>;

int launch_body(int argc, const char* const* argv, const LaunchOptions& options, const RankBody& body);

}  // namespace detail

/// Runs `body` on every rank of the job, and returns the status that `main` should return.
///
/// Under torchrun, mpiexec, srun or the like, this process is one of their ranks. Otherwise, for `nproc`
/// above 1 or with `restarts`, it starts the program again `nproc` times and waits, so whatever precedes the
/// call runs in each of them. An exception that leaves the body is printed, and ends all ranks. Call this
/// once, from `main`.
template <detail::LaunchBody Body>
[[nodiscard]] int launch(int argc, const char* const* argv, const LaunchOptions& options, Body&& body) {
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

#ifndef LOCKSTEP_COMPILED
#include <lockstep/comm/launch_inl.hpp>
#endif
