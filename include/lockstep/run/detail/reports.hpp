#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/report/detail/json_log.hpp>
#include <lockstep/report/detail/missed_reports.hpp>
#include <lockstep/report/detail/reclaim.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/report/reporter.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/detail/step_fingerprint.hpp>
#include <lockstep/train/detail/trainer.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <concepts>
#include <csignal>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Makes the lines of a log that holds each step's fingerprint, and so goes through a resume as any log does.
class FingerprintLines {
 public:
  FingerprintLines(std::int64_t steps_done, const NamedTexts& options, NamedModels models)
      : models_(std::move(models)) {
    for (const auto& [name, value] : options) options_[name] = value;
    if (steps_done == 0) initial_ = weights();
  }

  /// The models must be as the step has left them.
  std::string line(StepRecord record, const StepFingerprint& step, bool is_first) const {
    LogJson::object_t members{{"fingerprint", 1}, {"options", options_}};
    if (is_first && !initial_.is_null()) members["initial"] = initial_;
    auto data = LogJson::array(), updates = LogJson::array();
    for (const auto& [index, micro_batch] : step.data())
      data.push_back(
          {{"micro_batch", index}, {"digest", hex(micro_batch.digest)}, {"indices", micro_batch.indices}});
    for (const auto& update : step.updates())
      updates.push_back({{"model", update.model},
                         {"losses", update.losses},
                         {"gradients", digests(update.gradients)},
                         {"lr", update.lr}});
    members["data"] = std::move(data);
    members["updates"] = std::move(updates);
    members["weights"] = weights();
    record.metrics.clear();
    return json_line(record, std::move(members));
  }

 private:
  static std::string hex(std::uint32_t digest) { return fmt::format("{:08x}", digest); }

  static LogJson digests(const NamedDigests& all) {
    auto json = LogJson::array();
    for (const auto& [name, digest] : all) json.push_back(LogJson::array({name, hex(digest)}));
    return json;
  }

  LogJson weights() const {
    NamedDigests all;
    for (const auto& [name, model] : models_) {
      for (const auto& weight : unique_weights(*model))
        all.emplace_back(name + '.' + weight.name, checksum_of(weight.tensor));
    }
    return digests(all);
  }

  NamedModels models_;
  LogJson options_ = LogJson::object();
  LogJson initial_;  ///< The weights before the first step, if this process takes that.
};

/// A run's Reporter, on the main rank. Once it is open, no failure of it ends the run. The other ranks keep
/// the latest records, in case one of them has to save a step that the main rank did not live to report.
class RunReports {
 public:
  explicit RunReports(Group group) : group_(std::move(group)) {
    if (!state_of(group_).host_keeps_signals) failed_writes_.emplace(std::vector{SIGPIPE, SIGXFSZ});
  }

  /// Collective. A run that has just branched off sets aside the files that it finds, as a new one does. One
  /// that resumes takes back its own, which it knows by the `last` step that it reported.
  void open(const RunOptions& options, std::int64_t steps_done, const LastReport& last,
            std::optional<std::int64_t> total_steps, bool has_branched, const NamedTexts& settings,
            const NamedModels& models, const Json& missed) {
    keeps_ = !group_.is_main() && !options.checkpoints.directory.empty();
    succeed_together(group_, [&] {
      if (!options.fingerprints.empty() && (keeps_ || group_.is_main()))
        fingerprint_lines_.emplace(steps_done, settings, models);
      if (!group_.is_main()) return;
      if (has_branched) {
        const Reporter fresh(
            {.progress = false, .log = options.report.log, .tensorboard = options.report.tensorboard});
        const Reporter fresh_fingerprints({.progress = false, .log = options.fingerprints});
      } else if (last.record.step > 0) {
        for (const auto& path : {options.report.log, options.fingerprints}) reclaim_log(path, last);
        if (!options.report.tensorboard.empty()) reclaim_events(options.report.tensorboard, last);
        MissedReports::from_json(missed).catch_up(options.report.log, options.report.tensorboard,
                                                  options.fingerprints);
      }
      reporter_.emplace(options.report, steps_done, total_steps);
      if (!options.fingerprints.empty()) fingerprints_.emplace(options.fingerprints, steps_done);
    });
  }

  /// `fingerprint` is null if the run has none.
  void write(const StepRecord& record, const StepFingerprint* fingerprint) {
    ++written_;
    attempt([&] { reporter_->write(record); });
    if (fingerprints_)
      attempt(
          [&] { fingerprints_->write_line(fingerprint_lines_->line(record, *fingerprint, written_ == 1)); });
    if (!keeps_) return;
    if (kept_.size() == most_kept) kept_.pop_front();
    kept_.push_back(record);
    if (fingerprint != nullptr) kept_fingerprint_ = *fingerprint;
  }

  /// What this rank has kept of the steps after `step`. The models must be as the last has left them.
  Json kept_after(std::int64_t step) const {
    MissedReports missed;
    std::ranges::copy_if(kept_, std::back_inserter(missed.records),
                         [&](const auto& record) { return record.step > step; });
    if (kept_fingerprint_)
      missed.fingerprint = fingerprint_lines_->line(kept_.back(), *kept_fingerprint_, written_ == 1);
    return missed.to_json();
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
  /// A host that loses power also loses what it had written in the last half minute.
  static constexpr std::size_t most_kept = 1024;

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
  std::optional<FingerprintLines> fingerprint_lines_;
  std::optional<JsonLog> fingerprints_;
  std::int64_t written_ = 0;
  bool keeps_ = false;
  std::deque<StepRecord> kept_;
  std::optional<StepFingerprint> kept_fingerprint_;
  bool warned_ = false;
};

}  // namespace lockstep::detail
