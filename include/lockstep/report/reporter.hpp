#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/report/record.hpp>

#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <string_view>

namespace lockstep {

struct ReportOptions {
  bool progress = true;                 ///< On standard error, with a summary at the end.
  std::filesystem::path log{};          ///< A JSON Lines file. Empty: none.
  std::filesystem::path tensorboard{};  ///< A folder for event files. Empty: none.
};

namespace detail {

class EventLog;
class JsonLog;
class ProgressDisplay;

}  // namespace detail

/// Shows and records the steps of a run. Make one on a single rank, and use it from one thread.
class Reporter {
 public:
  /// Continues the files after `steps_done`, and drops what an earlier process wrote beyond that.
  explicit Reporter(const ReportOptions& options, std::int64_t steps_done = 0,
                    std::optional<std::int64_t> total_steps = std::nullopt);
  Reporter(Reporter&&) noexcept;
  Reporter& operator=(Reporter&&) noexcept;
  ~Reporter();

  /// Steps must increase, and may have gaps. Once this returns, the record survives a crash of the process.
  void write(const StepRecord& record);

  /// Returns once the records are on the disk. Call it before a checkpoint, so that a resume misses none.
  void flush();

  /// Writes a line to standard output, above the bar.
  void print(std::string_view line);

  /// Flushes, and ends the progress with the last step and a summary. Later records begin a new one.
  void finish(const TimeSpent& time = {});

 private:
  std::int64_t last_step_;
  std::unique_ptr<detail::JsonLog> log_;
  std::unique_ptr<detail::EventLog> events_;
  std::unique_ptr<detail::ProgressDisplay> display_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/report/reporter_inl.hpp>
#endif
