// How a process ends after its GPU or NCCL has failed.
#pragma once

#include <lockstep/detail/transport/c10d.hpp>

#include <cstdio>
#include <cstdlib>
#include <exception>
#include <functional>
#include <string>
#include <utility>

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

[[noreturn]] inline void exit_at_once(int status) {
  std::fflush(nullptr);
  std::_Exit(status);
}

/// Static destructors would unload CUDA under communicators that are still alive, or being aborted.
inline void skip_static_destructors() {
  ::on_exit([](int status, void*) { exit_at_once(status); }, nullptr);
}

/// After an error of the device, LibTorch's own threads and destructors throw where nothing can catch. While
/// this lives, that is reported, and ends the process with status 1.
class TerminateReport {
 public:
  explicit TerminateReport(std::function<void(const std::string&)> report) {
    current_report = std::move(report);
    earlier_handler = std::set_terminate([] {
      if (!std::current_exception()) return earlier_handler();
      current_report(current_exception_message());
      exit_at_once(EXIT_FAILURE);
    });
  }
  TerminateReport(const TerminateReport&) = delete;
  TerminateReport& operator=(const TerminateReport&) = delete;
  ~TerminateReport() { std::set_terminate(earlier_handler); }

 private:
  static inline std::function<void(const std::string&)> current_report;
  static inline std::terminate_handler earlier_handler = nullptr;
};

}  // namespace lockstep::detail
