#pragma once

#include <lockstep/comm/detail/command_line.hpp>
#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/job_store.hpp>
#include <lockstep/comm/detail/local_launcher.hpp>
#include <lockstep/comm/detail/membership.hpp>
#include <lockstep/comm/detail/placement.hpp>
#include <lockstep/comm/detail/rank_notes.hpp>
#include <lockstep/comm/detail/session.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/comm/launch.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/exit_status.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/random/detail/generators.hpp>

#include <c10/core/DeviceGuard.h>
#include <fmt/format.h>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <thread>

namespace lockstep::detail {

/// Keeps `notes` up to date while `body` runs. A refusal, or a status that the program has chosen, is final.
inline RankBody with_notes(const RankBody& body, RankNotes& notes) {
  return [&](Group& group) {
    state_of(group).activity->notes = &notes;
    try {
      const int status = body(group);
      notes.is_final = status != 0 && status != interrupted_status;
      return status;
    } catch (const Error& error) {
      notes.is_final = dynamic_cast<const OptionError*>(&error) != nullptr ||
                       dynamic_cast<const UsageError*>(&error) != nullptr;
      throw;
    }
  };
}

inline int run_on_device(Group group, const LaunchOptions& options, const RankBody& body,
                         const std::function<void(const std::string&)>& report) {
  if (options.keep_freed_memory && group.device().is_cpu()) keep_freed_memory();
  c10::OptionalDeviceGuard on_device;
  std::optional<TerminateReport> on_terminate;
  if (!group.device().is_cpu()) {
    on_device.reset_device(group.device());
    on_terminate.emplace(report);
  }
  seed_unless_seeded();
  state_of(group).launch_thread = std::this_thread::get_id();
  int status = 0;
  try {
    status = body(group);
  } catch (const Interrupted&) {
    status = interrupted_status;
  }
  if (status == 0 && state_of(group).interrupted) status = interrupted_status;
  return LostWork::is_reported() && (status == 0 || status == interrupted_status) ? EXIT_FAILURE : status;
}

inline int run_as_rank(const LaunchOptions& options, const Membership& member,
                       const std::vector<std::string>& arguments, const RankBody& body) {
  if (member.launcher != Launcher::local && member.rank == 0 && options.nproc > 1 &&
      options.nproc != member.size) {
    warn(
        "launch: nproc is {}, but {} say that {} ranks have been started, so it is ignored; ask the launcher "
        "for the number that you want",
        options.nproc, member.source, member.size);
  }
  if (member.launcher != Launcher::local && member.rank == 0 && options.restarts > 0) {
    warn(
        "launch: restarts is {}, but the ranks are another launcher's, so it is ignored; use torchrun's "
        "--max-restarts, or have the scheduler requeue the job",
        options.restarts);
  }
  Session session({options}, member,
                  find_rendezvous_endpoint(process_environment, member, options.network_interface));
  const auto report = [&](const std::string& error) {
    session.abandon(fmt::format("rank {} failed: {}", member.rank, error));
  };
  try {
    auto group = session.open_group();
    if (member.launcher == Launcher::variables) require_same_arguments(group, arguments);
    const int status = run_on_device(std::move(group), options, body, report);
    // A rank can be ended while it waits for the others, and what it has printed should not be lost.
    std::fflush(stdout);
    if (status == 0 || status == interrupted_status) {
      return session.finish(status != 0) ? interrupted_status : 0;
    }
    session.abandon(fmt::format("rank {} returned status {}", member.rank, status));
    return status;
  } catch (...) {
    report(current_exception_message());
    return EXIT_FAILURE;
  }
}

LOCKSTEP_INLINE int launch_body(int argc, const char* const* argv, const LaunchOptions& options,
                                const RankBody& body) {
  try {
    validate_launch(options);
    const auto member = find_membership(process_environment);
    const auto local = local_launcher_variable(process_environment);
    const auto own = local ? with_notes(body, SharedNotes::take_own(local->notes, local->rank)) : body;
    if (member && member->size > 1)
      return run_as_rank(options, *member, {argv + std::min(argc, 1), argv + argc}, own);
    if (!local && (options.nproc > 1 || options.restarts > 0)) return launch_locally(argc, argv, options);
    return run_on_device(Group::single(choose_device({options}, {})), options, own, print_failure);
  } catch (...) {
    print_failure(current_exception_message());
    return EXIT_FAILURE;
  }
}

}  // namespace lockstep::detail
