#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/report/detail/json_log.hpp>
#include <lockstep/report/detail/progress.hpp>
#include <lockstep/report/detail/tensorboard.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/report/reporter.hpp>

#include <concepts>
#include <cstdint>
#include <cstdio>
#include <memory>
#include <optional>
#include <string_view>
#include <utility>

namespace lockstep {
namespace detail {

/// Calls both functions, so that one output's failure does not cost the other its record.
template <std::invocable First, std::invocable Second>
void do_both(const First& first, const Second& second) {
  try {
    first();
  } catch (const FileError&) {
    second();
    throw;
  }
  second();
}

}  // namespace detail

LOCKSTEP_INLINE Reporter::Reporter(const ReportOptions& options, std::int64_t steps_done,
                                   std::optional<std::int64_t> total_steps)
    : last_step_(steps_done) {
  detail::require(steps_done >= 0, "Reporter: steps_done is {}; give 0 or more", steps_done);
  if (!options.log.empty()) log_ = std::make_unique<detail::JsonLog>(options.log, steps_done);
  if (!options.tensorboard.empty())
    events_ = std::make_unique<detail::EventLog>(options.tensorboard, steps_done);
  if (options.progress) display_ = std::make_unique<detail::ProgressDisplay>(steps_done, total_steps);
}

LOCKSTEP_INLINE void Reporter::write(const StepRecord& record) {
  detail::require<UsageError>(record.step > last_step_,
                              "Reporter: step {} comes after step {}; count from 1, and write each step "
                              "once with all its metrics",
                              record.step, last_step_);
  last_step_ = record.step;
  if (!log_ && !events_ && !display_) return;
  auto reported = detail::as_reported(record);
  if (display_) display_->update(reported);
  detail::do_both(
      [&] {
        if (log_) log_->write(reported);
      },
      [&] {
        if (events_) events_->write(reported);
      });
}

LOCKSTEP_INLINE void Reporter::flush() {
  detail::do_both(
      [&] {
        if (log_) log_->sync();
      },
      [&] {
        if (events_) events_->sync();
      });
}

LOCKSTEP_INLINE void Reporter::print(std::string_view line) {
  const auto put = [&] {
    std::fwrite(line.data(), 1, line.size(), stdout);
    std::fputc('\n', stdout);
    std::fflush(stdout);
  };
  display_ ? display_->make_room_for(put) : put();
}

LOCKSTEP_INLINE void Reporter::finish(const TimeSpent& time) {
  if (display_) display_->finish(time);
  flush();
}

LOCKSTEP_INLINE Reporter::Reporter(Reporter&&) noexcept = default;
LOCKSTEP_INLINE Reporter& Reporter::operator=(Reporter&&) noexcept = default;
LOCKSTEP_INLINE Reporter::~Reporter() = default;

}  // namespace lockstep
