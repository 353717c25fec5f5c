#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/launch_options.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/launch/environment.hpp>
#include <lockstep/detail/launch/launch_body.hpp>
#include <lockstep/detail/launch/launch_checks.hpp>
#include <lockstep/detail/launch/local_launcher.hpp>
#include <lockstep/detail/launch/session.hpp>
#include <lockstep/detail/transport/c10d.hpp>
#include <lockstep/detail/watchdog/diagnosis.hpp>

#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>
#include <malloc.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <string>

namespace lockstep::detail {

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

LOCKSTEP_INLINE int launch_body(int argc, char** argv, const LaunchOptions& options, const RankBody& body) {
  try {
    validate_launch(options);
    const auto member = find_membership(process_environment);
    if (member && member->size > 1) return run_as_rank(options, *member, body);
    if (!member && options.nproc > 1) return LocalLauncher(argc, argv, options).wait();
    return run_on_device(Group::single(choose_device(options, {})), options, body);
  } catch (...) {
    print_failure(current_exception_message());
    return EXIT_FAILURE;
  }
}

}  // namespace lockstep::detail
