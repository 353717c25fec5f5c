#pragma once

#include <lockstep/run/run_loop.hpp>
#include <lockstep/run/step.hpp>
#include <lockstep/train/evaluation.hpp>

#include <memory>
#include <string>

namespace lockstep {

/// The steps of a run that are still to do. Saves and stops happen when a loop over it advances.
template <class Source>
class Steps {
  using Feed = detail::Feed<std::remove_reference_t<Source>>;

 public:
  using Batch = typename Feed::Batch;

  auto begin() {
    detail::require<UsageError>(!std::exchange(begun_, true),
                                "Run: these steps were iterated before; call steps() again to go on");
    loop_.enter_loop();
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

 private:
  using Iterator = detail::LoopIterator<Steps, Step<Batch>>;
  friend Iterator;
  friend class Run;

  Steps(detail::RunLoop& loop, Source&& source)
      : loop_(loop),
        source_(std::forward<Source>(source)),
        feed_(source_, loop.group, detail::feed_options(loop.options)),
        step_(loop.engine, [this](std::int64_t local) { return feed_.batch(local); }) {
    const auto& options = loop.options;
    loop.start(feed_.identity(),
               options.length ? feed_.extent(*options.length, options.tokens_per_sample) : RunExtent{});
    feed_.start(loop.state.progress);
  }

  Step<Batch>* advance() {
    if (!loop_.between_steps()) return nullptr;
    const auto fed = loop_.engine.load([&] { return feed_.next(); });
    fed ? loop_.begin_step(*fed) : loop_.end(Ending::finished);
    return fed ? &step_ : nullptr;
  }

  void leave() noexcept { loop_.leave_loop(); }

  detail::RunLoop& loop_;
  Source source_;  ///< A reference, unless a temporary was passed.
  Feed feed_;
  Step<Batch> step_;
  bool begun_ = false;
};

/// Composes the components around the user's models and optimizers. The user owns the loop.
/// Unless noted, every rank makes the same calls in the same order.
class Run {
 public:
  /// Seeds the default generators, so make models after it.
  Run(const Group& group, const RunOptions& options) : loop_(group, options) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  /// Trains `model`, from the main rank's weights. The model and the optimizers must outlive the loop.
  template <Schedule S>
  ScheduledTrainee<S> attach(const std::string& name, ModelRef model, const Optimizers& optimizers,
                             S schedule, const UpdateOptions& options = {}, SchedulerOptions scheduler = {}) {
    loop_.require_not_started(name);
    scheduler.layout = loop_.group.layout();
    const auto attached = std::make_shared<detail::AttachedWith<S>>(
        name, make_updater(name, model, optimizers, options), optimizers, std::move(schedule), scheduler);
    detail::require_agreement(loop_.group,
                              {{name + " max_grad_norm", detail::text_of(options.max_grad_norm)}});
    loop_.add_model(name, model);
    loop_.checkpointer.add(name + "/optimizer", model, optimizers);
    loop_.checkpointer.add(name + "/update", attached->updater);
    loop_.checkpointer.add(name + "/scheduler", attached->scheduler);
    loop_.engine.trainees.push_back(attached);
    return ScheduledTrainee<S>(attached);
  }

  /// At the optimizers' own rates throughout.
  auto attach(const std::string& name, ModelRef model, const Optimizers& optimizers) {
    return attach(name, model, optimizers, constant());
  }

  /// Saves and restores `object` with the run. It must be equal on all ranks, and outlive the loop.
  /// A module, such as a teacher or an average of weights, is treated as an attached one is, but not trained.
  template <class T>
    requires std::convertible_to<T&, ModelRef> || Saveable<T>
  void add(const std::string& name, T& object) {
    loop_.require_not_started(name);
    if constexpr (std::convertible_to<T&, ModelRef>) {
      loop_.add_model(name, object);
    } else {
      loop_.checkpointer.add(name, object);
    }
  }

  /// Restores the newest checkpoint, and returns the steps that are left. `source` is a dataset or a stream.
  template <class Source>
    requires DataSource<std::remove_reference_t<Source>>
  [[nodiscard]] Steps<Source> steps(Source&& source) {
    if constexpr (std::is_reference_v<Source> && detail::ReadOnce<std::remove_reference_t<Source>>) {
      detail::require<UsageError>(
          !loop_.has_started(),
          "Run: steps() is called again with a stream that cannot restart, whose items "
          "may have been read ahead; give it a reset(), or pass a new one as a temporary");
    }
    return Steps<Source>(loop_, std::forward<Source>(source));
  }

  /// For a run with no dataset: each micro-batch is a range of `Positions`.
  [[nodiscard]] auto steps() {
    const auto& options = loop_.options;
    detail::require(!options.length || options.length->unit != Unit::epochs || options.max_steps_per_epoch,
                    "Run: length is {}, but with no dataset an epoch never ends; give it in steps, or set "
                    "max_steps_per_epoch",
                    detail::text_of(options.length));
    return Steps<detail::NoData>(loop_, {});
  }

  /// An evaluation of all the run's models. It changes nothing in the training that follows.
  template <DataSource Source>
  [[nodiscard]] Evaluation<Source> evaluate(Source& source, EvaluationOptions options = {}) {
    options.micro_batch = options.micro_batch.value_or(loop_.options.micro_batch);
    options.seed = options.seed.value_or(loop_.options.seed);
    options.precision = options.precision.value_or(loop_.options.precision);
    return Evaluation<Source>(loop_.group, loop_.models, source, options);
  }

  /// Saves when this step ends, or at once outside the loop. `score` ranks it for `checkpoints.keep_best`.
  void checkpoint(std::optional<double> score = {}) { loop_.request_checkpoint(score); }

  /// Ends the run for good with this step, as for early stopping: a resume finds nothing left to do.
  void finish() { loop_.state.finished_at_length = detail::text_of(loop_.options.length); }

  /// Any one rank may call this. The next update tells the others, and all pause after its step.
  void request_stop() { loop_.engine.votes.request_stop(); }

  /// Prints a line on the main rank, above the progress bar. Not collective.
  void print(std::string_view line) { loop_.print(line); }
  template <class... Args>
    requires(sizeof...(Args) > 0)
  void print(fmt::format_string<Args...> format, Args&&... args) {
    print(fmt::format(format, std::forward<Args>(args)...));
  }

  /// Up to the last step that has ended.
  const Progress& progress() const { return loop_.state.progress; }
  Ending ending() const { return loop_.ending; }

 private:
  detail::Updater make_updater(const std::string& name, ModelRef model, const Optimizers& optimizers,
                               const UpdateOptions& options) const {
    const auto& run = loop_.options;
    const auto expected_weight = static_cast<double>(run.micro_batch * run.tokens_per_sample.value_or(1));
    return {loop_.group, name,    model,
            optimizers,  options, {run.precision, run.full_determinism, run.reduction, expected_weight}};
  }

  detail::RunLoop loop_;
};

}  // namespace lockstep
