#pragma once

#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/data_source.hpp>
#include <lockstep/data/detail/source.hpp>
#include <lockstep/data/detail/stream_use.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/model/saveable.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/run/detail/loop.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/run/parts.hpp>
#include <lockstep/run/step.hpp>
#include <lockstep/train/evaluation.hpp>
#include <lockstep/train/scheduler.hpp>
#include <lockstep/train/update.hpp>

#include <fmt/format.h>

#include <concepts>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {
class TrainedModel;
}  // namespace detail

/// Trains the user's models with the user's optimizers: data, reduction, schedules, checkpoints and reports.
/// The user owns the loop. Unless noted, every rank makes the same calls in the same order.
class Run {
 public:
  /// Seeds the default generators, so make models after it.
  Run(const Group& group, const RunOptions& options) : loop_(group, options) {}
  Run(const Run&) = delete;
  Run& operator=(const Run&) = delete;

  /// Trains `model`, from the main rank's weights. The optimizers, and a model that is held by value, must
  /// outlive the loop.
  template <Schedule S>
  ScheduledTrainee<S> attach(const std::string& name, const ModelRef& model, const Optimizers& optimizers,
                             S schedule, const UpdateOptions& options = {},
                             const SchedulerOptions& scheduler = {}) {
    return add_scheduled<S>(name, model, optimizers, std::move(schedule), options, scheduler);
  }

  template <Schedule S>
  ScheduledTrainee<S> attach(const std::string& name, const ModelRef& model, const Optimizers& optimizers,
                             PacedSchedule<S> paced, const UpdateOptions& options = {}) {
    return add_scheduled<S>(name, model, optimizers, std::move(paced), options, {});
  }

  /// With no schedule, the rates are the program's to set, and are saved as it has set them.
  ScheduledTrainee<LrSchedule> attach(const std::string& name, const ModelRef& model,
                                      const Optimizers& optimizers, const UpdateOptions& options = {}) {
    return add_scheduled<LrSchedule>(name, model, optimizers, {}, options, {});
  }

  /// Saves and restores `object` with the run. It must outlive the loop. If it differs between ranks,
  /// each gets its own back, and the run resumes only on as many.
  /// A module, such as a teacher or an average of weights, is treated as an attached one is, but not trained.
  template <class T>
    requires std::convertible_to<T&, ModelRef> || detail::RequiredSaveable<T>
  void add(const std::string& name, T& object) {
    if constexpr (std::convertible_to<T&, ModelRef>) {
      const ModelRef model = object;
      add(name, model);
    } else {
      require_not_started(name);
      registry().add(name, object);
    }
  }

  void add(const std::string& name, const ModelRef& model);

  /// State that belongs to the work: `count` parts in the job, of which this rank makes its share with
  /// `make(index)`, each under default generators of its own. They are saved, and restored on any layout.
  template <std::invocable<std::int64_t> Make,
            detail::RequiredSaveable Part = std::invoke_result_t<Make&, std::int64_t>>
  Parts<Part> add_parts(const std::string& name, std::int64_t count, Make&& make) {
    const auto own = std::make_shared<std::vector<Part>>();
    const auto [first, keys] =
        make_parts(name, count, own, [&](std::int64_t index) { own->push_back(make(index)); });
    registry().add_parts(name, count, first, std::span(*own), detail::PartsOf::work, keys->draws());
    return {count, first, loop_.group().size(), loop_.options().max_ranks, own, keys};
  }

  /// Saves and restores an object that each rank has for itself. The run then resumes only on as many ranks.
  template <detail::RequiredSaveable T>
  void add_per_rank(const std::string& name, T& object) {
    prepare_for_parts(name, loop_.group().size());
    registry().add_parts(name, loop_.group().size(), loop_.group().rank(), std::span(&object, 1),
                         detail::PartsOf::ranks);
  }

  /// Restores the newest checkpoint, and returns the steps that are left. `source` is a dataset or a stream.
  template <class Source>
    requires(!detail::instance_of<std::remove_cvref_t<Source>, Parts> &&
             detail::RequiredSource<std::remove_reference_t<Source>>)
  [[nodiscard]] Steps<Source> steps(Source&& source) {
    if constexpr (std::is_reference_v<Source> && detail::ReadOnce<std::remove_reference_t<Source>>) {
      detail::require<UsageError>(
          !loop_.has_started(),
          "Run: steps() is called again with a stream that cannot restart, whose items "
          "may have been read ahead; give it a reset(), or pass a new one as a temporary");
    }
    // Before a temporary is moved from.
    const detail::StreamUse check(loop_.group(), source, /*for_training=*/true);
    if (loop_.has_started()) check.require_no_copy();
    return Steps<Source>(loop_, std::forward<Source>(source));
  }

  /// For a run with no dataset: each micro-batch is a range of `Positions`.
  [[nodiscard]] auto steps() {
    require_end_without_data();
    return Steps<detail::NoData>(loop_, {});
  }

  /// Each part is one micro-batch of every step, and counts as `micro_batch` samples.
  template <class Part>
  [[nodiscard]] Steps<Parts<Part>> steps(Parts<Part> parts) {
    require_end_without_data();
    return Steps<Parts<Part>>(loop_, std::move(parts));
  }

  /// An evaluation of all the run's models. It changes nothing in the training that follows. Before
  /// `steps()`, it is of the checkpoint that the run will resume.
  template <detail::RequiredSource Source>
  [[nodiscard]] Evaluation<Source> evaluate(Source& source, EvaluationOptions options = {}) {
    options.micro_batch = options.micro_batch.value_or(loop_.options().micro_batch);
    options.seed = options.seed.value_or(loop_.options().seed);
    options.precision = options.precision.value_or(loop_.options().precision);
    return Evaluation<Source>(loop_.group(), models(), source, options, prepare_models());
  }

  /// Saves when this step ends, also by `break`, or at once outside a step. `score` ranks it for
  /// `checkpoints.keep_best`.
  void checkpoint(std::optional<double> score = {}) { loop_.request_checkpoint(score); }

  /// Ends the run for good with this step, as for early stopping: a resume finds nothing left to do.
  void finish() { loop_.finish(); }

  /// Any one rank may call this. The next update tells the others, and all pause after its step.
  void request_stop() { loop_.trainer().request_stop(); }

  /// Prints a line on the main rank, above the progress bar. Not collective.
  void print(std::string_view line) { loop_.print(line); }
  template <class... Args>
    requires(sizeof...(Args) > 0)
  void print(fmt::format_string<Args...> format, Args&&... args) {
    print(fmt::format(format, std::forward<Args>(args)...));
  }

  /// Up to the last step that has ended.
  const Progress& progress() const { return loop_.progress(); }
  Ending ending() const { return loop_.ending(); }

 private:
  template <Schedule S>
  ScheduledTrainee<S> add_scheduled(const std::string& name, const ModelRef& model,
                                    const Optimizers& optimizers, AnySchedule any,
                                    const UpdateOptions& options, SchedulerOptions scheduler) {
    const auto schedule = detail::erase_schedule(std::move(any));
    scheduler.layout = loop_.group().layout();
    std::shared_ptr<ProcessAwareScheduler<S>> made;
    auto trained = add_trained(name, model, optimizers, options, schedule.pace, [&] {
      made.reset(new ProcessAwareScheduler<S>(detail::Scheduler(optimizers, schedule, scheduler)));
      return std::shared_ptr<detail::Scheduler>(made, &made->core_);
    });
    return {std::move(trained), *made};
  }

  /// Collective.
  std::shared_ptr<detail::TrainedModel> add_trained(
      const std::string& name, const ModelRef& model, const Optimizers& optimizers,
      const UpdateOptions& options, detail::Pace pace,
      c10::function_ref<std::shared_ptr<detail::Scheduler>()> make_scheduler);

  /// Collective.
  void prepare_for_parts(const std::string& name, std::int64_t count);

  /// Collective. Calls `make` for each index of this rank's share, and returns the first with their keys.
  /// Keeps `parts` alive.
  std::pair<std::int64_t, std::shared_ptr<detail::PartKeys>> make_parts(
      const std::string& name, std::int64_t count, std::shared_ptr<void> parts,
      c10::function_ref<void(std::int64_t)> make);

  void require_end_without_data() const;
  void require_not_started(std::string_view name) const;
  std::vector<ModelRef> models();
  detail::PrepareModels prepare_models();
  detail::StateRegistry& registry();

  std::vector<std::shared_ptr<void>> parts_;
  detail::RunLoop loop_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/run/run_inl.hpp>
#endif
