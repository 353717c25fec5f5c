#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/launch/signals.hpp>
#include <lockstep/detail/transport/together.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/report/reporter.hpp>

#include <concepts>
#include <csignal>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>

namespace lockstep::detail {

/// A run's Reporter, on the main rank. Once it is open, no failure of it ends the run.
class RunReports {
 public:
  explicit RunReports(Group group) : group_(std::move(group)) {}

  /// Collective.
  void open(const ReportOptions& options, std::int64_t steps_done, std::optional<std::int64_t> total_steps) {
    succeed_together(group_, [&] {
      if (group_.is_main()) reporter_.emplace(options, steps_done, total_steps);
    });
  }

  void write(const StepRecord& record) {
    attempt([&] { reporter_->write(record); });
  }
  void flush() {
    attempt([&] { reporter_->flush(); });
  }
  void finish(const TimeSpent& time) {
    attempt([&] { reporter_->finish(time); });
  }
  void print(std::string_view line) { reporter_ ? reporter_->print(line) : group_.print(line); }

 private:
  template <std::invocable Report>
  void attempt(const Report& report) {
    try {
      if (reporter_) report();
    } catch (const FileError& error) {
      if (std::exchange(warned_, true)) return;
      warn("Run: {}; training goes on, and that file will lack steps until it can be written again",
           error.what());
    }
  }

  Group group_;
  /// Uncaught, these end the process at a write to a closed pipe, or past the limit on a file's size.
  SignalWatch failed_writes_{{SIGPIPE, SIGXFSZ}};
  std::optional<Reporter> reporter_;
  bool warned_ = false;
};

}  // namespace lockstep::detail
