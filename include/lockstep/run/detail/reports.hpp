#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/report/detail/json_log.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/report/reporter.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/detail/step_fingerprint.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <concepts>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

using NamedModels = std::vector<std::pair<std::string, ModelRef>>;

/// A log whose lines hold each step's fingerprint, so that it goes through a resume as any log does.
class FingerprintLog {
 public:
  FingerprintLog(const std::filesystem::path& path, std::int64_t steps_done, const NamedTexts& options,
                 NamedModels models)
      : log_(path, steps_done), models_(std::move(models)), options_(joined(options, [](const auto& option) {
          return json_string(option.first) + ':' + json_string(option.second);
        })) {
    if (steps_done == 0) initial_ = fmt::format(R"("initial":[{}],)", weights());
  }

  void write(StepRecord record, const StepFingerprint& step) {
    const auto data = joined(step.data(), [](const auto& entry) {
      return fmt::format(R"({{"micro_batch":{},"digest":"{:08x}","indices":[{}]}})", entry.first,
                         entry.second.digest, fmt::join(entry.second.indices, ","));
    });
    const auto updates = joined(step.updates(), [](const StepFingerprint::Update& update) {
      const auto losses = joined(update.losses, [](const auto& loss) {
        return fmt::format("[{},{}]", loss.first, log_number(loss.second));
      });
      return fmt::format(R"({{"model":{},"losses":[{}],"gradients":[{}],"lr":{}}})",
                         json_string(update.model), losses, digests(update.gradients), log_number(update.lr));
    });
    record.metrics.clear();
    log_.write(record,
               fmt::format(R"("fingerprint":1,"options":{{{}}},{}"data":[{}],"updates":[{}],"weights":[{}])",
                           options_, std::exchange(initial_, {}), data, updates, weights()));
  }

  void sync() { log_.sync(); }

 private:
  static std::string joined(const auto& items, const auto& text_of) {
    std::string all;
    for (const auto& item : items) all += (all.empty() ? "" : ",") + text_of(item);
    return all;
  }

  static std::string digests(const NamedDigests& all) {
    return joined(all, [](const auto& each) {
      return fmt::format(R"([{},"{:08x}"])", json_string(each.first), each.second);
    });
  }

  std::string weights() const {
    NamedDigests all;
    for (const auto& [name, model] : models_) {
      for (const auto& weight : unique_weights(*model))
        all.emplace_back(name + '.' + weight.name, checksum_of(weight.tensor));
    }
    return digests(all);
  }

  JsonLog log_;
  NamedModels models_;
  std::string options_;
  std::string initial_;
};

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
