#pragma once

#include <lockstep/comm/detail/c10d.hpp>
#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/job_store.hpp>
#include <lockstep/comm/detail/placement.hpp>
#include <lockstep/comm/detail/rank_notes.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <sys/prctl.h>
#include <sys/wait.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <cstdlib>
#include <deque>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// This program, started again as one rank. It dies with this object, and with this process.
class RankProcess {
 public:
  RankProcess(std::vector<std::string> words, const LocalLaunch& launch) {
    std::vector<char*> arguments;
    arguments.reserve(words.size() + 1);
    for (auto& word : words) arguments.push_back(word.data());
    // By its own name if it still has one, so that `ps` shows that.
    std::error_code error;
    auto program = std::filesystem::read_symlink("/proc/self/exe", error);
    if (!std::filesystem::exists(program, error)) program = "/proc/self/exe";
    arguments.push_back(nullptr);

    const auto prefix = fmt::format("{}=", local_launch_variable);
    auto variable = fmt::format("{}{} {} {} {} {}", prefix, launch.launcher, launch.rank, launch.size,
                                launch.port, launch.notes);
    std::vector<char*> variables{variable.data()};
    for (char** entry = environ; *entry != nullptr; ++entry) {
      if (!std::string_view(*entry).starts_with(prefix)) variables.push_back(*entry);
    }
    variables.push_back(nullptr);

    // Until exec the child has this process's handlers, which would swallow a signal meant for the rank.
    sigset_t all_signals;
    sigset_t blocked_before;
    sigfillset(&all_signals);
    ::pthread_sigmask(SIG_SETMASK, &all_signals, &blocked_before);
    id_ = ::fork();
    for (int signal = 1; id_ == 0 && signal < NSIG; ++signal) {
      if (std::signal(signal, SIG_DFL) == SIG_IGN) std::signal(signal, SIG_IGN);
    }
    ::pthread_sigmask(SIG_SETMASK, &blocked_before, nullptr);
    if (id_ == 0) {
      ::prctl(PR_SET_PDEATHSIG, SIGKILL);
      if (::getppid() == launch.launcher) ::execve(program.c_str(), arguments.data(), variables.data());
      ::_exit(127);
    }
    if (id_ < 0) {
      fail<GroupError>("launch: cannot start rank {}: {}", launch.rank,
                       std::generic_category().message(errno));
    }
  }
  RankProcess(const RankProcess&) = delete;
  RankProcess& operator=(const RankProcess&) = delete;
  ~RankProcess() {
    if (!running()) return;
    send(SIGKILL);
    ::waitpid(id_, nullptr, 0);
  }

  bool running() {
    int status = W_EXITCODE(EXIT_FAILURE, 0);  // Stands if the program ignores SIGCHLD, which loses it.
    if (!wait_status_ && ::waitpid(id_, &status, WNOHANG) != 0) wait_status_ = status;
    return !wait_status_;
  }

  void send(int signal) const {
    if (!wait_status_) ::kill(id_, signal);
  }

  /// The exit status as a shell gives it. 0 while the rank runs.
  int status() const {
    if (!wait_status_) return 0;
    return WIFSIGNALED(*wait_status_) ? 128 + WTERMSIG(*wait_status_) : WEXITSTATUS(*wait_status_);
  }

  bool failed() const { return status() != 0 && status() != interrupted_status; }

  std::string describe_ending() const {
    if (!wait_status_) return "lost its connections";
    return WIFSIGNALED(*wait_status_) ? "was killed by " + describe_signal(WTERMSIG(*wait_status_))
                                      : fmt::format("exited with status {}", status());
  }

 private:
  pid_t id_ = 0;
  std::optional<int> wait_status_;
};

/// One start of a job on this host: its ranks, and the store that it serves for them.
class LocalJob {
 public:
  LocalJob(const std::vector<std::string>& arguments, const LaunchOptions& options) : notes_(options.nproc) {
    Endpoint endpoint{.host = loopback_address, .one_host = true};
    if (options.nproc > 1) {
      const SigpipeBlock no_sigpipe;
      connection_ = open_store(endpoint, true, options.start_timeout);
    }
    std::fflush(nullptr);
    for (int rank = 0; rank < options.nproc; ++rank)
      ranks_.emplace_back(arguments,
                          LocalLaunch{::getpid(), rank, options.nproc, endpoint.port, notes_.descriptor()});
  }

  /// Passes on `signals`, says why the job failed if it does, and returns its exit status.
  int wait(SignalWatch& signals) {
    constexpr std::chrono::milliseconds period(20);
    // After a failure the ranks' watchdogs end them. This is for ranks that are frozen, or have none yet.
    constexpr std::chrono::milliseconds grace(4000);
    std::chrono::milliseconds silence(0);
    std::optional<int> first_failed;
    int status = 0;
    std::int64_t beats = 0;
    for (bool running = true; running && silence < grace;) {
      std::this_thread::sleep_for(period);
      const int signal = signals.take_sent();
      const auto earlier_beats = std::exchange(beats, 0);
      running = false;
      for (std::size_t rank = 0; rank < ranks_.size(); ++rank) {
        auto& process = ranks_[rank];
        running |= process.running();
        if (signal != 0) process.send(signal);
        if (process.failed() && !first_failed) first_failed = static_cast<int>(rank);
        status = std::max(status, process.status());
        beats += notes_.by_rank()[rank].beats;
      }
      silence = first_failed && beats == earlier_beats ? silence + period : std::chrono::milliseconds(0);
    }
    return first_failed ? report_failure(*first_failed) : status;
  }

  /// The furthest step that any rank has begun, or 0.
  std::int64_t step() const {
    std::int64_t furthest = 0;
    for (const auto& notes : notes_.by_rank()) furthest = std::max(furthest, notes.step.load());
    return furthest;
  }

  bool has_failed_for_good() const {
    return std::ranges::any_of(notes_.by_rank(),
                               [](const RankNotes& notes) { return notes.is_final.load(); });
  }

 private:
  int report_failure(int first_failed) const {
    if (!connection_) {
      if (ranks_[0].status() > 128) print_failure("rank 0 " + ranks_[0].describe_ending());
      return ranks_[0].status();
    }
    const JobStore store(connection_);
    const auto failure = store.failure().value_or(JobFailure{.rank = first_failed, .vanished = true});
    const auto& culprit = ranks_.at(failure.rank);
    print_failure(failure.vanished
                      ? fmt::format("rank {} {}; it was last seen {}", failure.rank,
                                    culprit.describe_ending(), store.status(failure.rank).activity)
                      : failure.text);
    return culprit.failed() ? culprit.status() : EXIT_FAILURE;
  }

  SharedNotes notes_;
  StorePtr connection_;  ///< Null for a single rank, which reports for itself.
  std::deque<RankProcess> ranks_;
};

/// Runs a job on this host, and again after each failure that a new start may get past. Returns its exit
/// status.
inline int launch_locally(int argc, const char* const* argv, const LaunchOptions& options) {
  require(argc >= 1 && argv != nullptr, "launch: argc is {}; pass on the arguments of main", argc);
  SignalWatch signals(options.forwarded_signals);
  make_room_for_sockets({.rank = -1, .size = options.nproc});
  std::optional<std::int64_t> failed_at;
  for (int restart = 1;; ++restart) {
    LocalJob job({argv, argv + argc}, options);
    const int status = job.wait(signals);
    if (status == 0 || status == interrupted_status || restart > options.restarts ||
        signals.received() != 0 || job.has_failed_for_good())
      return status;
    if (std::exchange(failed_at, job.step()) == job.step()) {
      note("the job has failed twice in a row {}, so it is not started again",
           job.step() > 0 ? fmt::format("at step {}", job.step()) : "before its first step");
      return status;
    }
    note("starting the job again: restart {} of {}", restart, options.restarts);
  }
}

}  // namespace lockstep::detail
