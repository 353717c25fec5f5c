#pragma once

#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/unseeded.hpp>
#include <lockstep/report/reporter.hpp>
#include <lockstep/run/settings.hpp>
#include <lockstep/run/step_engine.hpp>

#include <memory>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

/// How far a run has come: a few numbers, and nothing per rank.
struct RunState {
  int version = 1;
  Progress progress{};
  std::int64_t tokens = 0;
  /// The length in force when the user finished the run early, else empty. Another length reopens it.
  std::string finished_at_length{};

  void fields(auto&& field) {
    field("version", version);
    field("progress", progress);
    field("tokens", tokens);
    field("finished_at_length", finished_at_length);
  }
};

/// What happens between steps: the resume, reports, checkpoints and the decision to end.
class RunLoop {
 public:
  RunLoop(const Group& run_group, const RunOptions& run_options)
      : group(run_group),
        options(agreed(run_group, validated(run_options))),
        engine(group, options),
        checkpointer(group, options.checkpoints) {
    if (options.full_determinism) {
      enable_full_determinism({.threads = options.threads.value_or(1), .fill_uninitialized_memory = false});
    } else if (options.threads) {
      at::set_num_threads(*options.threads);
    }
    if (group.is_main() && drew_before_seeding()) {
      warn(
          "Run: random numbers were drawn before any seed was set, so a model or data made from them differ "
          "at every start; make them after the Run, or call set_seed first");
    }
    set_seed(options.seed);
    checkpointer.add("run", state);
  }

  const Group group;
  const RunOptions options;
  StepEngine engine;
  Checkpointer checkpointer;
  RunState state;
  Ending ending = Ending::none;
  std::vector<ModelRef> models;

  bool has_started() const { return data_.has_value(); }

  void require_not_started(std::string_view name) const {
    require<UsageError>(!has_started(),
                        "Run: \"{}\" comes after steps(), which has restored everything else; attach "
                        "and add before that call",
                        name);
  }

  /// Collective.
  void add_model(const std::string& name, ModelRef model) {
    make_replicas_equal(group, name, model);
    checkpointer.add(name, *model);
    engine.buffers.watch(model);
    models.push_back(model);
  }

  /// Collective. The first call restores the newest checkpoint.
  void start(const NamedTexts& data, const RunExtent& extent) {
    require<UsageError>(!looping_,
                        "Run: steps() was called inside the loop over its steps; one loop runs at a time");
    if (data_) {
      require<UsageError>(data == *data_,
                          "Run: steps() was given other data than before, {} after {}; use a "
                          "second Run for a second dataset",
                          data, *data_);
      return;
    }
    require<UsageError>(!engine.trainees.empty(),
                        "Run: there is nothing to train; call attach before steps()");
    require_agreement(group, data);
    for (const auto& trainee : engine.trainees) {
      if (engine.trainees.size() > 1) trainee->updater.isolate();
      trainee->set_extent(extent);
    }
    restore(data);
    data_ = data;
    if (group.is_main()) reporter_.emplace(options.report, state.progress.steps, extent.updates);
    if (saved_step_) print(fmt::format("resumed after step {}", *saved_step_));
  }

  void enter_loop() {
    engine.votes.open();
    ending = Ending::none;
    looping_ = true;
    loop_time_.emplace(seconds_in_loops_);
  }

  /// Collective. Ends the step that is under way, if any, and returns whether another should follow.
  bool between_steps() {
    if (in_step_) {
      engine.end_step();
      count_step();
      const auto period = options.check_replicas_every;
      if (period > 0 && state.progress.steps % period == 0) {
        for (const auto& model : models) check_replicas(group, model);
      }
    }
    if (const auto reason = reason_to_end(); reason != Ending::none) {
      end(reason);
      return false;
    }
    if (checkpoint_due_) save();
    return true;
  }

  void begin_step(const FedStep& fed) {
    if (const auto& every = options.checkpoints.every) periods_before_ = measure(every->unit) / every->count;
    engine.begin_step(fed);
    in_step_ = true;
  }

  /// Collective.
  void end(Ending reason) {
    ending = reason;
    if (checkpoint_due_ || state.progress.steps > saved_step_.value_or(0)) save();
    checkpointer.wait();
    if (reason == Ending::interrupted) mark_interrupted(group);
    // Code after the loop draws the same numbers whether or not this process ran any step.
    rekey_default_generators(derive_seed(options.seed, Purpose::step, state.progress.steps, 0),
                             group.device());
    loop_time_.reset();
    if (!reporter_) return;
    auto time = engine.time;
    time.compute = seconds_in_loops_ - time.data - time.communication - time.checkpoint;
    reporter_->finish(time);
    if (reason != Ending::finished) {
      print(fmt::format("{} after step {}", reason == Ending::stopped ? "stopped" : "interrupted",
                        state.progress.steps));
    }
  }

  /// After `break`, a step that has changed the weights counts, so that a later loop does not repeat it.
  void leave_loop() noexcept {
    try {
      if (in_step_ && engine.has_updated() && std::uncaught_exceptions() == 0) count_step();
    } catch (const std::exception& error) {
      warn("Run: the last step could not be reported: {}", error.what());
    }
    engine.votes.close();
    loop_time_.reset();
    in_step_ = looping_ = false;
  }

  void request_checkpoint(std::optional<double> score) {
    require<UsageError>(has_started(), "Run: checkpoint() comes after steps(), which restores the run");
    checkpoint_due_ = true;
    score_ = score;
    if (looping_) return;
    save();
    checkpointer.wait();
  }

  void print(std::string_view line) { reporter_ ? reporter_->print(line) : group.print(line); }

 private:
  static const RunOptions& agreed(const Group& group, const RunOptions& options) {
    require(group.layout().ranks_per_replica == 1,
            "Run: a replica has {} ranks, but Run is data parallel only; use the samplers and shards alone",
            group.layout().ranks_per_replica);
    require_agreement(group, shared_settings(options));
    return options;
  }

  void restore(const NamedTexts& data) {
    RunSettings settings{.must_match = deciding_settings(options),
                         .affect_bits = rounding_settings(options, group.device())};
    settings.must_match.insert(settings.must_match.end(), data.begin(), data.end());
    saved_step_ = checkpointer.resume(settings);
    require_state_version("Run", state.version, 1);
    if (state.finished_at_length != text_of(options.length)) state.finished_at_length.clear();
  }

  std::int64_t measure(Unit unit) const {
    switch (unit) {
      case Unit::updates:
        return engine.trainees.front()->applied().updates;
      case Unit::samples:
        return state.progress.samples;
      case Unit::tokens:
        return state.tokens;
      case Unit::epochs:
        return state.progress.epoch;
      default:
        return state.progress.steps;
    }
  }

  void count_step() {
    in_step_ = false;
    const auto& fed = engine.fed();
    auto& record = engine.record();
    state.progress = fed.plan.after;
    state.tokens += record.tokens;
    if (const auto& every = options.checkpoints.every) {
      checkpoint_due_ |= measure(every->unit) / every->count > periods_before_;
    }
    if (!reporter_) return;

    if (fed.left_unused > 0) engine.log("left_unused", static_cast<double>(fed.left_unused));
    record.step = state.progress.steps;
    record.samples = state.progress.samples;
    record.tokens = state.tokens == state.progress.samples ? 0 : state.tokens;
    record.global_batch = fed.plan.size;
    record.epoch = fed.plan.before.epoch;
    reporter_->write(record);
  }

  Ending reason_to_end() const {
    const auto& length = options.length;
    if (!state.finished_at_length.empty() || (length && measure(length->unit) >= length->count))
      return Ending::finished;
    if (options.stop.after_steps && state.progress.steps >= *options.stop.after_steps) return Ending::stopped;
    return engine.votes.agreed();
  }

  /// The log goes to disk first, so that it holds every step that a resume will not repeat.
  void save() {
    checkpoint_due_ = false;
    if (options.checkpoints.directory.empty()) return;
    const Stopwatch stopwatch(engine.time.checkpoint);
    if (reporter_) reporter_->flush();
    checkpointer.save(state.progress.steps, std::exchange(score_, std::nullopt));
    saved_step_ = state.progress.steps;
  }

  std::optional<NamedTexts> data_;  ///< Set once the run has started.
  std::optional<Reporter> reporter_;
  bool looping_ = false;
  bool in_step_ = false;

  std::optional<std::int64_t> saved_step_;
  std::int64_t periods_before_ = 0;
  bool checkpoint_due_ = false;
  std::optional<double> score_;

  double seconds_in_loops_ = 0;
  std::optional<Stopwatch> loop_time_;
};

}  // namespace lockstep::detail
