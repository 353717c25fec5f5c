#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/stream_use.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/run/detail/loop.hpp>
#include <lockstep/run/detail/run_step.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/run/parts.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/scheduler.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

class TrainedModel;

}  // namespace detail

/// What `Run::attach` returns. It names the model in calls of a step, when a run has several.
class Trainee {
 public:
  const std::string& name() const;
  /// The work that its optimizers have applied, which skipped updates do not add to.
  const AppliedWork& applied() const;
  /// 1 unless the run is in fp16.
  double loss_scale() const;

  /// In the next backward, a hook sees the gradient of the micro-batch's summed loss times this.
  double gradient_scale() const;

 protected:
  explicit Trainee(std::shared_ptr<detail::TrainedModel> model) : model_(std::move(model)) {}

 private:
  template <class>
  friend class Step;

  std::shared_ptr<detail::TrainedModel> model_;
};

/// A `Trainee` that remembers the type of its schedule.
template <Schedule S>
class ScheduledTrainee : public Trainee {
 public:
  /// The run steps it. It is here for reading rates and for feeding a plateau schedule.
  ProcessAwareScheduler<S>& scheduler() const { return *scheduler_; }

 private:
  friend class Run;

  ScheduledTrainee(std::shared_ptr<detail::TrainedModel> model, ProcessAwareScheduler<S>& scheduler)
      : Trainee(std::move(model)), scheduler_(&scheduler) {}

  ProcessAwareScheduler<S>* scheduler_;
};

/// One global batch. Iterate it for this rank's micro-batches, of which there may be none, then update.
/// It can be iterated several times, with or without backward.
template <class Batch>
class Step {
 public:
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  auto begin() {
    step_.begin_pass();
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// To iterate in place of the step: a pass with the random numbers of the one before, such as its dropout
  /// masks.
  Step& repeat() {
    step_.repeat_pass();
    return *this;
  }

  /// From 1: the steps that are done once this one is.
  std::int64_t number() const { return step_.share().plan.after.steps; }
  /// From 0.
  std::int64_t epoch() const { return step_.share().plan.before.epoch; }
  bool ends_epoch() const { return step_.share().plan.after.epoch > epoch(); }
  /// Its samples, over all ranks.
  std::int64_t size() const { return step_.share().plan.size; }
  /// Samples that the epoch leaves unused, if this step ends it.
  std::int64_t left_unused() const { return step_.share().left_unused; }
  /// Over all ranks.
  std::int64_t micro_batches() const { return step_.share().micro_batches; }
  /// Which of those the loop is at, from 0.
  std::int64_t micro_batch_index() const { return step_.micro_batch_index(); }

  /// In the loop: the indices of this micro-batch's samples. Of a stream or no data, their positions; of a
  /// part, its index.
  std::vector<std::int64_t> indices() const { return step_.indices(); }

  /// Backward for a loss that is the mean over `weight` samples or tokens, as LibTorch's are by default.
  /// The step's loss is the weighted mean over all its micro-batches.
  void backward_mean(const at::Tensor& loss, const Number& weight) {
    step_.backward(nullptr, detail::Aggregation::weighted_mean, loss, weight);
  }
  void backward_mean(const Trainee& trainee, const at::Tensor& loss, const Number& weight) {
    step_.backward(trainee.model_.get(), detail::Aggregation::weighted_mean, loss, weight);
  }
  /// Backward for a loss that is the sum over `weight` samples or tokens.
  void backward_sum(const at::Tensor& loss, const Number& weight) {
    step_.backward(nullptr, detail::Aggregation::weighted_sum, loss, weight);
  }
  void backward_sum(const Trainee& trainee, const at::Tensor& loss, const Number& weight) {
    step_.backward(trainee.model_.get(), detail::Aggregation::weighted_sum, loss, weight);
  }

  /// Metrics of this micro-batch. The next update, or `totals`, totals them over all ranks, returns and
  /// reports them.
  void add_mean(std::string_view name, const Number& mean, const Number& weight) {
    step_.add_metric(name, detail::Aggregation::weighted_mean, mean, weight);
  }
  void add_sum(std::string_view name, const Number& value) {
    step_.add_metric(name, detail::Aggregation::sum, value, 0);
  }
  /// Rows of this micro-batch, for `totals`.
  void gather(std::string_view name, const at::Tensor& rows) { step_.gather(name, rows); }
  /// Collective, between passes. Takes the metrics and rows that were added since the last such call or
  /// update.
  StepTotals totals() { return step_.totals(); }
  /// Reports a value that needs no totalling, as the main rank gives it.
  void log(std::string_view name, double value) { step_.log(name, value); }

  /// Any rank may call this: the next update is then skipped on all.
  void skip_update() { step_.request_skip(); }

  /// Collective, and optional. Puts the step's unclipped gradients on the parameters, to be read or changed
  /// (alike on all ranks) before `update`.
  UpdateResult reduce() { return step_.reduce(nullptr); }
  UpdateResult reduce(const Trainee& trainee) { return step_.reduce(trainee.model_.get()); }

  /// Collective: every rank must call this. Reduces, clips, steps the optimizer and the schedule, and
  /// clears the gradients.
  UpdateResult update() { return step_.update(nullptr); }
  UpdateResult update(const Trainee& trainee) { return step_.update(trainee.model_.get()); }

 private:
  using Item = std::remove_reference_t<Batch>;
  using Iterator = detail::LoopIterator<Step, Item>;
  friend Iterator;
  template <class>
  friend class Steps;

  Step(detail::RunStep& step, std::function<Batch(std::int64_t)> fetch)
      : step_(step), fetch_(std::move(fetch)) {}

  Item* advance() {
    batch_.reset();
    const bool more = step_.next_micro_batch([&](std::int64_t local) {
      batch_.emplace(fetch_(local));
      if constexpr (!std::is_reference_v<Batch>) {
        if (step_.takes_fingerprints())
          detail::for_each_tensor(*batch_, [&](const at::Tensor& tensor) { step_.note_data(local, tensor); });
      }
    });
    return more ? &static_cast<Item&>(*batch_) : nullptr;
  }

  void leave() noexcept {
    batch_.reset();
    step_.leave_pass();
  }

  detail::RunStep& step_;
  std::function<Batch(std::int64_t)> fetch_;
  std::optional<std::conditional_t<std::is_reference_v<Batch>, std::reference_wrapper<Item>, Batch>> batch_;
};

/// The steps of a run that are still to do. Iterate it, or call `next`. Saves and stops happen as a step
/// ends.
template <class Source>
class Steps {
  using Feed = detail::Feed<std::remove_reference_t<Source>>;

 public:
  using Batch = typename Feed::Batch;

  auto begin() {
    detail::require<UsageError>(!std::exchange(begun_, true),
                                "Run: these steps were iterated before; call steps() again to go on");
    loop_.enter_loop([this](std::int64_t local) { return feed_.indices(local); });
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// For a program that has a loop of its own. Ends the step under way, if any, and begins the next. Null
  /// from the end of the run on.
  Step<Batch>* next() {
    if (has_ended_) return nullptr;
    is_driven_ = true;
    // An exception destroys this, and so leaves the loop.
    auto iterator = driven_ ? std::move(++*std::exchange(driven_, std::nullopt)) : begin();
    has_ended_ = iterator == end();
    if (has_ended_) return nullptr;
    driven_.emplace(std::move(iterator));
    return &step_;
  }

  /// Ends the step now, with its report and any checkpoint. Call it if saved state changes before the next
  /// step is asked for. False if the run has ended.
  bool end_step() {
    if (has_ended_) return false;
    return loop_.end_step() || (driven_ && next() != nullptr);
  }

 private:
  using Iterator = detail::LoopIterator<Steps, Step<Batch>>;
  friend Iterator;
  friend class Run;

  Steps(detail::RunLoop& loop, Source&& source)
      : loop_(loop),
        source_(std::forward<Source>(source)),
        use_(loop.group(), source_, /*for_training=*/true),
        feed_(source_, loop.group(), detail::batch_options_of(loop.options())),
        step_(loop.step(), [this](std::int64_t local) -> Batch { return feed_.batch(local); }) {
    loop.start(feed_.order(), [&] { return detail::summarise(source_); });
    use_.begin();
    feed_.pass_over([&loop](std::int64_t number) { return loop.passes_over(number); });
    feed_.start(loop.progress());
  }

  Step<Batch>* advance() {
    return loop_.next_step([&] { return feed_.next(); }) ? &step_ : nullptr;
  }

  void leave() noexcept {
    loop_.leave_loop();
    if (is_driven_) loop_.warn_of_unsaved_steps();
    feed_.stop();
    use_.end();
  }

  detail::RunLoop& loop_;
  Source source_;  ///< A reference, unless a temporary was passed.
  detail::StreamUse use_;
  Feed feed_;
  Step<Batch> step_;
  bool begun_ = false;
  bool has_ended_ = false;
  bool is_driven_ = false;
  std::optional<Iterator> driven_;  ///< The loop that `next` is in.
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/run/step_inl.hpp>
#endif
