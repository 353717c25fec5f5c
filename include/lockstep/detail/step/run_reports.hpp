#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/launch/signals.hpp>
#include <lockstep/detail/report/fingerprint_log.hpp>
#include <lockstep/detail/transport/together.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/report/reporter.hpp>
#include <lockstep/run/options.hpp>

#include <concepts>
#include <csignal>
#include <cstdint>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A run's Reporter, on the main rank. Once it is open, no failure of it ends the run.
class RunReports {
 public:
  explicit RunReports(Group group) : group_(std::move(group)) {
    if (!state_of(group_).host_keeps_signals) failed_writes_.emplace(std::vector{SIGPIPE, SIGXFSZ});
  }

  /// Collective. A run that has just branched off sets aside the files that it finds, as a new one does.
  void open(const RunOptions& options, std::int64_t steps_done, std::optional<std::int64_t> total_steps,
            bool has_branched, const NamedTexts& settings, const NamedModels& models) {
    succeed_together(group_, [&] {
      if (!group_.is_main()) return;
      if (has_branched) {
        const Reporter fresh(
            {.progress = false, .log = options.report.log, .tensorboard = options.report.tensorboard});
        const Reporter fresh_fingerprints({.progress = false, .log = options.fingerprints});
      }
      reporter_.emplace(options.report, steps_done, total_steps);
      if (!options.fingerprints.empty())
        fingerprints_.emplace(options.fingerprints, steps_done, settings, models);
    });
  }

  void write(const StepRecord& record, const StepFingerprint& fingerprint) {
    attempt([&] { fingerprints_->write(record, fingerprint); });
  }

  void write(const StepRecord& record) {
    attempt([&] { reporter_->write(record); });
  }
  void flush() {
    attempt([&] { reporter_->flush(); });
    if (fingerprints_) attempt([&] { fingerprints_->sync(); });
  }
  void finish(const TimeSpent& time) {
    attempt([&] { reporter_->finish(time); });
    if (fingerprints_) attempt([&] { fingerprints_->sync(); });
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
  std::optional<SignalWatch> failed_writes_;
  std::optional<Reporter> reporter_;
  std::optional<FingerprintLog> fingerprints_;
  bool warned_ = false;
};

}  // namespace lockstep::detail
