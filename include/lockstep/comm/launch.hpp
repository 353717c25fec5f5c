#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/launch_options.hpp>
#include <lockstep/comm/local_launcher.hpp>
#include <lockstep/comm/session.hpp>

#include <malloc.h>

#include <concepts>
#include <functional>
#include <type_traits>

namespace lockstep {
namespace detail {

using RankBody = std::function<int(Group&)>;

inline std::string current_exception_message() {
  try {
    throw;
  } catch (const std::exception& error) {
    return message_of(error);
  } catch (...) {
    return "an exception that is no std::exception";
  }
}

/// Every backward frees its activations. By default glibc hands them back to the system, and the next
/// forward takes a page fault for every 4 KiB of them.
inline void keep_freed_memory() {
#ifdef __GLIBC__
  ::mallopt(M_MMAP_THRESHOLD, 32 << 20);  // The most that it accepts.
  ::mallopt(M_TRIM_THRESHOLD, 1 << 30);
#endif
}

inline int run_on_device(Group group, const LaunchOptions& options, const RankBody& body) {
  if (options.keep_freed_memory && group.device().is_cpu()) keep_freed_memory();
  c10::OptionalDeviceGuard on_device;
  if (group.device().is_cuda()) on_device.reset_device(group.device());
  const int status = body(group);
  return status == 0 && state_of(group).interrupted ? interrupted_status : status;
}

inline int run_as_rank(const LaunchOptions& options, const Membership& member, const RankBody& body) {
  Session session(options, member);
  try {
    const int status = run_on_device(session.open_group(), options, body);
    // A rank can be ended while it waits for the others, and what it has printed should not be lost.
    std::fflush(stdout);
    if (status == 0 || status == interrupted_status) {
      return session.finish(status != 0) ? interrupted_status : 0;
    }
    session.abandon(fmt::format("rank {} returned status {}", member.rank, status));
    return status;
  } catch (...) {
    session.abandon(fmt::format("rank {} failed: {}", member.rank, current_exception_message()));
    return EXIT_FAILURE;
  }
}

inline int launch_body(int argc, char** argv, const LaunchOptions& options, const RankBody& body) {
  try {
    validate(options);
    const auto member = find_membership(process_environment);
    if (member && member->size > 1) return run_as_rank(options, *member, body);
    if (!member && options.nproc > 1) return LocalLauncher(argc, argv, options).wait();
    return run_on_device(Group::single(choose_device(options, {})), options, body);
  } catch (...) {
    print_failure(current_exception_message());
    return EXIT_FAILURE;
  }
}

template <class Body>
concept LaunchBody =
    std::invocable<Body&, Group&> && (std::is_void_v<std::invoke_result_t<Body&, Group&>> ||
                                      std::same_as<std::invoke_result_t<Body&, Group&>, int>);

}  // namespace detail

/// Runs `body` on every rank of the job, and returns the status that `main` should return.
///
/// Under torchrun, mpirun or srun this process is one of their ranks. Otherwise, for `nproc` above 1, it
/// starts the program again that many times and waits, so whatever precedes the call runs in each of them.
/// An exception that leaves the body is printed, and ends all ranks. Call this once, from `main`.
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
