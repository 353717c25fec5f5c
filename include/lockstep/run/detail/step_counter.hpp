#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/sampling.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/run/detail/run_state.hpp>
#include <lockstep/run/detail/settings.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/detail/trainer.hpp>
#include <lockstep/train/update.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <variant>

namespace lockstep::detail {

/// Counts each step into a run's state and schedules, and makes its record. Nothing here is collective.
class StepCounter {
 public:
  StepCounter(const RunOptions& options, Trainer& trainer, RunState& state)
      : options_(options), trainer_(trainer), state_(state) {}

  /// The step under way, or the last one.
  const StepShare& share() const { return share_; }

  void begin_step(const StepShare& share) {
    mark_start();
    share_ = share;
    record_ = {.global_batch = share.plan.size, .epoch = share.plan.before.epoch};
    first_loss_ = {.weighted = true};
    last_skip_ = Skip::none;
    StepInfo step{.number = share.plan.after.steps,
                  .micro_batches = share.micro_batches,
                  .own = {share.own.begin, share.own.begin + share.local_micro_batches},
                  .samples = share.plan.size};
    if (options_.tokens_per_sample) step.tokens = step.samples * *options_.tokens_per_sample;
    trainer_.begin_step(step);
  }

  /// The step's first update gives the record its loss, rate and tokens.
  void note_update(const TrainedModel& model, const UpdateResult& result) {
    const Total loss{result.loss * result.weight, result.weight, true};
    if (&model == &first_model()) last_skip_ = result.skip;
    if (trainer_.state().updates() == 1) {
      first_loss_ = loss;
      record_.loss = result.loss;
      record_.lr = result.lr;
      record_.tokens = TrainedModel::tokens_of(trainer_.state().info(), result);
    }
    const bool several = trainer_.trained().size() > 1;
    if (several) {
      trainer_.state().count({{model.name() + "/loss", loss}});
      trainer_.log(model.name() + "/loss", result.loss);
      trainer_.log(model.name() + "/lr", result.lr);
    }
    if (!result.applied()) trainer_.log(several ? model.name() + "/skipped" : "skipped", 1);
  }

  StepRecord end_step() {
    state_.epoch_sums.add_step(record_.epoch, first_loss_, trainer_.state().metrics());
    trainer_.state().end_step();
    // With a length in updates, the first model's are the run's measure.
    const auto& length = options_.length;
    const bool in_updates = length && length->unit == Unit::updates;
    const auto ticks = in_updates ? std::max<std::int64_t>(measure(Unit::updates) - length_before_, 1) : 1;
    for (const auto& model : trainer_.trained())
      model->scheduler().end_step(
          {model.get() == &first_model() ? 1 : ticks, share_.plan.size, record_.tokens});
    advance(share_.plan, record_.tokens);
    state_.counts_tokens |= record_.tokens != 0 && record_.tokens != share_.plan.size;
    const bool may_stall = in_updates || (length && length->unit == Unit::tokens);
    state_.idle_steps = may_stall && measure(length->unit) == length_before_ ? state_.idle_steps + 1 : 0;
    state_.last_step = state_.progress.steps;
    state_.last_lr = record_.lr;
    state_.last_loss = record_.loss;
    return finished_record();
  }

  /// Counts a step that is not trained on.
  void pass_over(const PlannedStep& step) {
    mark_start();
    advance(step, step.size * options_.tokens_per_sample.value_or(0));
  }

  /// True if the step that was counted last has ended a period of `checkpoints.every`.
  bool has_ended_period() const { return periods() > periods_before_; }

  bool has_reached_length() const {
    return options_.length && measure(options_.length->unit) >= options_.length->count;
  }

  bool has_stalled() const {
    return options_.max_idle_steps > 0 && state_.idle_steps >= options_.max_idle_steps;
  }

  [[noreturn]] void fail_as_stalled() const {
    constexpr const char* causes[] = {"had no update, or none that added to it",
                                      "had no backward with any weight",
                                      "had a loss or gradient that was not finite",
                                      "was skipped by skip_update()", "had a backward that threw"};
    fail<UsageError>(
        "Run: the length is {}, but {} steps in a row have added nothing to it, so the run would never end; "
        "in the last, {} {}. Fix that, give the length in steps, or raise max_idle_steps",
        text_of(options_.length), state_.idle_steps, first_model().name(),
        causes[static_cast<int>(last_skip_)]);
  }

  EpochTotals epoch_totals() const {
    auto sums = state_.epoch_sums;
    if (trainer_.state().in_step()) sums.add_step(record_.epoch, first_loss_, trainer_.state().metrics());
    return {sums.loss.value(), metrics_of(sums.metrics)};
  }

 private:
  TrainedModel& first_model() const { return *trainer_.trained().front(); }

  std::int64_t measure(Unit unit) const {
    switch (unit) {
      case Unit::updates:
        return first_model().scheduler().applied().updates;
      case Unit::samples:
        return state_.progress.samples;
      case Unit::tokens:
        return state_.tokens;
      case Unit::epochs:
        return state_.progress.epoch;
      default:
        return state_.progress.steps;
    }
  }

  std::int64_t periods() const {
    const auto& every = options_.checkpoints.every;
    return every ? measure(every->unit) / every->count : 0;
  }

  void mark_start() {
    periods_before_ = periods();
    if (options_.length) length_before_ = measure(options_.length->unit);
  }

  void advance(const PlannedStep& step, std::int64_t tokens) {
    state_.progress = step.after;
    state_.tokens += tokens;
    for (const auto& model : trainer_.trained()) model->scheduler().move_to(state_.progress);
  }

  StepRecord finished_record() {
    if (share_.left_unused > 0) trainer_.log("left_unused", static_cast<double>(share_.left_unused));
    auto record = record_;
    record.step = state_.progress.steps;
    record.samples = state_.progress.samples;
    record.tokens = state_.counts_tokens ? state_.tokens : 0;
    record.metrics = trainer_.state().logged();
    if (const auto* mixture = std::get_if<Mixture>(&options_.loader.sampling)) add_sources(record, *mixture);
    return record;
  }

  /// Adds how far each source of a mixture has come: now and then, if there are many.
  static void add_sources(StepRecord& record, const Mixture& mixture) {
    if (record.step % divide_up(std::ssize(mixture.sources()), 16) != 0) return;
    const auto counts = mixture.counts(record.samples);
    for (std::size_t source = 0; source < counts.size(); ++source) {
      const auto& [name, size, weight] = mixture.sources()[source];
      record.metrics.emplace_back(name + "/samples", static_cast<double>(counts[source]));
      record.metrics.emplace_back(name + "/epochs",
                                  static_cast<double>(counts[source]) / static_cast<double>(size));
    }
  }

  const RunOptions& options_;
  Trainer& trainer_;
  RunState& state_;

  StepShare share_;
  StepRecord record_;                ///< The step under way. Its `tokens` are that step's alone.
  Total first_loss_;                 ///< That of the step's first update.
  Skip last_skip_ = Skip::none;      ///< What became of the first model's update in this step.
  std::int64_t length_before_ = 0;   ///< How much of its length the run had before this step.
  std::int64_t periods_before_ = 0;  ///< Whole periods of `checkpoints.every` before this step.
};

}  // namespace lockstep::detail
