#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/plan/sampling.hpp>
#include <lockstep/report/detail/json_log.hpp>
#include <lockstep/report/detail/reclaim.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/report/reporter.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/detail/step_fingerprint.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/detail/trainer.hpp>
#include <lockstep/train/update.hpp>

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

/// A log whose lines hold each step's fingerprint, so that it goes through a resume as any log does.
class FingerprintLog {
 public:
  FingerprintLog(const std::filesystem::path& path, std::int64_t steps_done, const NamedTexts& options,
                 NamedModels models)
      : log_(path, steps_done), models_(std::move(models)) {
    for (const auto& [name, value] : options) options_[name] = value;
    if (steps_done == 0) initial_ = weights();
  }

  void write(StepRecord record, const StepFingerprint& step) {
    LogJson::object_t members{{"fingerprint", 1}, {"options", options_}};
    if (!initial_.is_null()) members["initial"] = std::exchange(initial_, nullptr);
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
    log_.write(record, std::move(members));
  }

  void sync() { log_.sync(); }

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

  JsonLog log_;
  NamedModels models_;
  LogJson options_ = LogJson::object();
  LogJson initial_;  ///< The weights before the first step, until that step is written.
};

/// Notes an update for its step's record. The step's first update gives the loss, the rate and the tokens.
inline void record_update(StepRecord& record, Trainer& trainer, const TrainedModel& model,
                          const UpdateResult& result) {
  if (trainer.state().updates() == 1) {
    record.loss = result.loss;
    record.lr = result.lr;
    record.tokens = TrainedModel::tokens_of(trainer.state().info(), result);
  }
  const bool several = trainer.trained().size() > 1;
  if (several) {
    trainer.log(model.name() + "/loss", result.loss);
    trainer.log(model.name() + "/lr", result.lr);
  }
  if (!result.applied()) trainer.log(several ? model.name() + "/skipped" : "skipped", 1);
}

/// Adds how far each source of a mixture has come: now and then, if there are many.
inline void record_sources(StepRecord& record, const Mixture& mixture) {
  if (record.step % divide_up(std::ssize(mixture.sources()), 16) != 0) return;
  const auto counts = mixture.counts(record.samples);
  for (std::size_t source = 0; source < counts.size(); ++source) {
    const auto& [name, size, weight] = mixture.sources()[source];
    record.metrics.emplace_back(name + "/samples", static_cast<double>(counts[source]));
    record.metrics.emplace_back(name + "/epochs",
                                static_cast<double>(counts[source]) / static_cast<double>(size));
  }
}

/// A run's Reporter, on the main rank. Once it is open, no failure of it ends the run.
class RunReports {
 public:
  explicit RunReports(Group group) : group_(std::move(group)) {
    if (!state_of(group_).host_keeps_signals) failed_writes_.emplace(std::vector{SIGPIPE, SIGXFSZ});
  }

  /// Collective. A run that has just branched off sets aside the files that it finds, as a new one does. One
  /// that resumes takes back its own, which it knows by the `last` step that it reported.
  void open(const RunOptions& options, std::int64_t steps_done, const LastReport& last,
            std::optional<std::int64_t> total_steps, bool has_branched, const NamedTexts& settings,
            const NamedModels& models) {
    succeed_together(group_, [&] {
      if (!group_.is_main()) return;
      if (has_branched) {
        const Reporter fresh(
            {.progress = false, .log = options.report.log, .tensorboard = options.report.tensorboard});
        const Reporter fresh_fingerprints({.progress = false, .log = options.fingerprints});
      } else if (last.record.step > 0) {
        for (const auto& path : {options.report.log, options.fingerprints}) reclaim_log(path, last);
        if (!options.report.tensorboard.empty()) reclaim_events(options.report.tensorboard, last);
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
