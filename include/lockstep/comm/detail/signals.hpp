#pragma once

#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/core/detail/require.hpp>

#include <fmt/format.h>

#include <unistd.h>

#include <array>
#include <atomic>
#include <csignal>
#include <cstdint>
#include <ctime>
#include <mutex>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline std::string describe_signal(int signal) {
  constexpr std::array<std::pair<int, const char*>, 13> names{{{SIGHUP, "SIGHUP"},
                                                               {SIGINT, "SIGINT"},
                                                               {SIGQUIT, "SIGQUIT"},
                                                               {SIGILL, "SIGILL"},
                                                               {SIGABRT, "SIGABRT"},
                                                               {SIGBUS, "SIGBUS"},
                                                               {SIGFPE, "SIGFPE"},
                                                               {SIGKILL, "SIGKILL"},
                                                               {SIGUSR1, "SIGUSR1"},
                                                               {SIGSEGV, "SIGSEGV"},
                                                               {SIGUSR2, "SIGUSR2"},
                                                               {SIGPIPE, "SIGPIPE"},
                                                               {SIGTERM, "SIGTERM"}}};
  for (const auto& [number, name] : names) {
    if (number == signal) return name;
  }
  return fmt::format("signal {}", signal);
}

/// Notes signals while it lives. Handlers that were there before are still called, and are put back at the
/// end. A second Ctrl-C ends the process at once. Watches may overlap.
class SignalWatch {
 public:
  explicit SignalWatch(const std::vector<int>& signals) {
    for (const int signal : signals) {
      struct sigaction current{};
      require(signal > 0 && signal < NSIG && signal != SIGKILL && signal != SIGSTOP &&
                  ::sigaction(signal, nullptr, &current) == 0,
              "signals: {} cannot be caught; give signals such as SIGTERM, SIGINT or SIGUSR1",
              describe_signal(signal));
    }
    auto& table = handlers();
    const std::lock_guard lock(table.mutex);
    table.launcher = local_launcher_variable(process_environment) ? ::getppid() : -1;
    for (const int signal : signals) {
      if (signal == SIGHUP && is_ignored(signal)) continue;
      auto& slot = table.slots[signal];
      watched_.push_back({signal, slot.arrivals, slot.sent_by_processes});
      if (slot.watches++ > 0) continue;
      if (signal == SIGINT) table.first_interrupt_ms = 0;
      struct sigaction action{};
      action.sa_sigaction = handle;
      action.sa_flags = SA_SIGINFO | SA_RESTART;
      ::sigaction(signal, nullptr, &slot.previous);
      ::sigaction(signal, &action, nullptr);
    }
  }
  SignalWatch(const SignalWatch&) = delete;
  SignalWatch& operator=(const SignalWatch&) = delete;

  ~SignalWatch() {
    const std::lock_guard lock(handlers().mutex);
    for (const auto& watched : watched_) {
      auto& slot = handlers().slots[watched.signal];
      struct sigaction current{};
      ::sigaction(watched.signal, nullptr, &current);
      // A handler that the user has installed since then stays.
      if (--slot.watches == 0 && current.sa_sigaction == handle) {
        ::sigaction(watched.signal, &slot.previous, nullptr);
      }
    }
  }

  /// A signal that has arrived since construction, or 0.
  int received() const {
    for (const auto& watched : watched_) {
      if (handlers().slots[watched.signal].arrivals != watched.arrivals) return watched.signal;
    }
    return 0;
  }

  /// A signal that a process has sent since it was last taken, or 0. Those from the terminal are left out:
  /// they reach the whole process group by themselves.
  int take_sent() {
    for (auto& watched : watched_) {
      const unsigned sent = handlers().slots[watched.signal].sent_by_processes;
      if (std::exchange(watched.taken, sent) != sent) return watched.signal;
    }
    return 0;
  }

 private:
  struct Watched {
    int signal;
    unsigned arrivals;
    unsigned taken;
  };

  struct Slot {
    int watches;
    struct sigaction previous;
    std::atomic<unsigned> arrivals;
    std::atomic<unsigned> sent_by_processes;
  };

  struct Handlers {
    std::mutex mutex;
    std::array<Slot, NSIG> slots;
    std::atomic<pid_t> launcher;
    std::atomic<std::int64_t> first_interrupt_ms;
  };

  /// Handlers belong to the process, so this is the one piece of state that does too.
  static Handlers& handlers() {
    static constinit Handlers table{};
    return table;
  }

  static bool is_ignored(int signal) {
    struct sigaction current{};
    ::sigaction(signal, nullptr, &current);
    return current.sa_handler == SIG_IGN;
  }

  /// One Ctrl-C can arrive twice: passed on by the launcher, or sent to a process and then to its group.
  static bool is_second_interrupt(const siginfo_t& info) {
    if (info.si_code == SI_USER && info.si_pid == handlers().launcher) return false;
    timespec now{};
    ::clock_gettime(CLOCK_MONOTONIC, &now);
    const std::int64_t now_ms = now.tv_sec * 1000 + now.tv_nsec / 1'000'000;
    std::int64_t first_ms = 0;
    return !handlers().first_interrupt_ms.compare_exchange_strong(first_ms, now_ms) &&
           now_ms - first_ms > 100;
  }

  static void handle(int signal, siginfo_t* info, void* context) {
    auto& slot = handlers().slots[signal];
    ++slot.arrivals;
    if (info->si_code != SI_KERNEL) ++slot.sent_by_processes;
    if (slot.previous.sa_handler != SIG_DFL && slot.previous.sa_handler != SIG_IGN) {
      if ((slot.previous.sa_flags & SA_SIGINFO) != 0) {
        slot.previous.sa_sigaction(signal, info, context);
      } else {
        slot.previous.sa_handler(signal);
      }
    }
    if (signal == SIGINT && is_second_interrupt(*info)) {
      std::signal(SIGINT, SIG_DFL);
      std::raise(SIGINT);
    }
  }

  std::vector<Watched> watched_;
};

/// c10d counts on Python to ignore SIGPIPE. Threads that start while this lives never get it.
class SigpipeBlock {
 public:
  SigpipeBlock() {
    sigemptyset(&pipe_);
    sigaddset(&pipe_, SIGPIPE);
    ::pthread_sigmask(SIG_BLOCK, &pipe_, &previous_);
  }
  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;
  ~SigpipeBlock() {
    const timespec no_wait{};
    ::sigtimedwait(&pipe_, nullptr, &no_wait);
    ::pthread_sigmask(SIG_SETMASK, &previous_, nullptr);
  }

 private:
  sigset_t pipe_{};
  sigset_t previous_{};
};

}  // namespace lockstep::detail
