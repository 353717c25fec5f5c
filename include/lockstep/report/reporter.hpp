#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/report/json_log.hpp>
#include <lockstep/report/progress.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/report/tensorboard.hpp>

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

namespace lockstep {

struct ReportOptions {
  bool progress = true;                 ///< On standard error, with a summary at the end.
  std::filesystem::path log{};          ///< A JSON Lines file. Empty: none.
  std::filesystem::path tensorboard{};  ///< A folder for event files. Empty: none.
};

/// Shows and records the steps of a run. Make one on a single rank, and use it from one thread.
class Reporter {
 public:
  /// Continues the files after `steps_done`, and drops what an earlier process wrote beyond that.
  explicit Reporter(const ReportOptions& options, std::int64_t steps_done = 0,
                    std::optional<std::int64_t> total_steps = std::nullopt)
      : last_step_(steps_done) {
    detail::require(steps_done >= 0, "Reporter: steps_done is {}; give 0 or more", steps_done);
    if (!options.log.empty()) log_.emplace(options.log, steps_done);
    if (!options.tensorboard.empty()) events_.emplace(options.tensorboard, steps_done);
    if (options.progress) display_ = std::make_unique<detail::ProgressDisplay>(steps_done, total_steps);
  }

  /// Steps must increase, and may have gaps. Once this returns, the record survives a crash of the process.
  void write(const StepRecord& record) {
    detail::require<UsageError>(record.step > last_step_,
                                "Reporter: step {} comes after step {}; count from 1, and write each step "
                                "once with all its metrics",
                                record.step, last_step_);
    last_step_ = record.step;
    if (!log_ && !events_ && !display_) return;
    auto reported = detail::as_reported(record);
    if (log_) log_->write(reported);
    if (events_) events_->write(reported);
    if (display_) display_->update(std::move(reported));
  }

  /// Returns once the records are on the disk. Call it before a checkpoint, so that a resume misses none.
  void flush() {
    if (log_) log_->sync();
    if (events_) events_->sync();
  }

  /// Writes a line to standard output, above the bar.
  void print(std::string_view line) {
    const auto put = [&] {
      std::fwrite(line.data(), 1, line.size(), stdout);
      std::fputc('\n', stdout);
      std::fflush(stdout);
    };
    display_ ? display_->make_room_for(put) : put();
  }

  /// Flushes, and ends the progress with the last step and a summary. Later records begin a new one.
  void finish(const TimeSpent& time = {}) {
    flush();
    if (display_) display_->finish(time);
  }

 private:
  std::int64_t last_step_;
  std::optional<detail::JsonLog> log_;
  std::optional<detail::EventLog> events_;
  std::unique_ptr<detail::ProgressDisplay> display_;
};

}  // namespace lockstep
