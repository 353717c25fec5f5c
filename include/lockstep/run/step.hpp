#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/detail/source.hpp>
#include <lockstep/data/detail/stream_use.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/run/detail/loop.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/detail/trainer.hpp>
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
    trainer_.begin_pass();
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// To iterate in place of the step: a pass with the random numbers of the one before, such as its dropout
  /// masks.
  Step& repeat() {
    trainer_.repeat_pass();
    return *this;
  }

  /// The step's number, from 1: the steps that are done once this one is.
  std::int64_t number() const { return loop_.share().plan.after.steps; }
  /// The step's epoch, from 0.
  std::int64_t epoch() const { return loop_.share().plan.before.epoch; }
  bool ends_epoch() const { return loop_.share().plan.after.epoch > epoch(); }
  /// The step's samples, over all ranks.
  std::int64_t size() const { return loop_.share().plan.size; }
  /// Samples that the epoch leaves unused, if this step ends it.
  std::int64_t left_unused() const { return loop_.share().left_unused; }
  /// The step's micro-batches, over all ranks.
  std::int64_t micro_batches() const { return loop_.share().micro_batches; }
  /// The micro-batch that the loop is at, from 0.
  std::int64_t micro_batch_index() const { return trainer_.micro_batch("micro_batch_index"); }

  /// In the loop: the indices of this micro-batch's samples. For a stream or no data, their positions; for a
  /// part, its index.
  std::vector<std::int64_t> indices() const { return trainer_.indices(); }

  /// Backward for a loss that is the mean over `weight` samples or tokens, as LibTorch's are by default.
  /// The step's loss is the weighted mean over all its micro-batches.
  void backward_mean(const at::Tensor& loss, const Number& weight) {
    trainer_.backward(trainer_.find(nullptr), detail::Aggregation::weighted_mean, loss, weight);
  }
  void backward_mean(const Trainee& trainee, const at::Tensor& loss, const Number& weight) {
    trainer_.backward(trainer_.find(trainee.model_.get()), detail::Aggregation::weighted_mean, loss, weight);
  }
  /// Backward for a loss that is the sum over `weight` samples or tokens.
  void backward_sum(const at::Tensor& loss, const Number& weight) {
    trainer_.backward(trainer_.find(nullptr), detail::Aggregation::weighted_sum, loss, weight);
  }
  void backward_sum(const Trainee& trainee, const at::Tensor& loss, const Number& weight) {
    trainer_.backward(trainer_.find(trainee.model_.get()), detail::Aggregation::weighted_sum, loss, weight);
  }

  /// Metrics of this micro-batch. The next update, or `totals`, totals them over all ranks, returns and
  /// reports them.
  void add_mean(std::string_view name, const Number& mean, const Number& weight) {
    trainer_.add_metric(name, detail::Aggregation::weighted_mean, mean, weight);
  }
  void add_sum(std::string_view name, const Number& value) {
    trainer_.add_metric(name, detail::Aggregation::sum, value, 0);
  }
  /// The same for each element of a vector, such as accuracy by class. On a GPU the host waits for the
  /// values.
  void add_vector_mean(std::string_view name, const at::Tensor& means, const at::Tensor& weights) {
    detail::for_each_element(name, means, weights, [&](const auto& element, double mean, double weight) {
      add_mean(element, mean, weight);
    });
  }
  void add_vector_sum(std::string_view name, const at::Tensor& values) {
    detail::for_each_element(name, values, {},
                             [&](const auto& element, double value, double) { add_sum(element, value); });
  }
  /// Rows of this micro-batch, for `totals`.
  void gather(std::string_view name, const at::Tensor& rows) { trainer_.gather(name, rows); }
  /// Collective, between passes. Takes the metrics and rows that were added since the last such call or
  /// update.
  StepTotals totals() { return trainer_.totals(); }
  /// Up to this step's latest update or `totals`.
  EpochTotals epoch_totals() const { return loop_.epoch_totals(); }
  /// Reports a value that needs no totalling, as the main rank gives it.
  void log(std::string_view name, double value) { trainer_.log(name, value); }

  /// Any rank may call this: the next update is then skipped on all.
  void skip_update() { trainer_.request_skip(); }

  /// Collective, and optional. Puts the step's unclipped gradients on the parameters, to be read or changed
  /// (alike on all ranks) before `update`.
  UpdateResult reduce() { return loop_.reduce(nullptr); }
  UpdateResult reduce(const Trainee& trainee) { return loop_.reduce(trainee.model_.get()); }

  /// Collective: every rank must call this. Reduces, clips, steps the optimizer and the schedule, and
  /// clears the gradients.
  UpdateResult update() { return loop_.update(nullptr); }
  UpdateResult update(const Trainee& trainee) { return loop_.update(trainee.model_.get()); }

 private:
  using Item = std::remove_reference_t<Batch>;
  using Iterator = detail::LoopIterator<Step, Item>;
  friend Iterator;
  template <class>
  friend class Steps;

  Step(detail::RunLoop& loop, detail::Feed& feed) : loop_(loop), trainer_(loop.trainer()), feed_(feed) {}

  Item* advance() {
    if (trainer_.next_micro_batch()) return &feed_.loaded<Batch>();
    trainer_.end_pass();
    return nullptr;
  }

  void leave() noexcept { trainer_.leave_pass(); }

  detail::RunLoop& loop_;
  detail::Trainer& trainer_;
  detail::Feed& feed_;
};

/// The steps of a run that are still to do. Iterate it, or call `next`. Saves and stops happen as a step
/// ends.
template <class Source>
class Steps {
 public:
  using Batch = detail::BatchOf<std::remove_reference_t<Source>>;

  auto begin() {
    detail::require<UsageError>(!std::exchange(begun_, true),
                                "Run: these steps were iterated before; call steps() again to go on");
    loop_.enter_loop(feed_);
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// For a program that has a loop of its own. Ends the step under way, if any, and begins the next. Null
  /// from the end of the run on.
  Step<Batch>* next() {
    if (has_ended_) return nullptr;

    // An exception destroys this, and so leaves the loop.
    auto earlier = std::exchange(driven_, std::nullopt);
    loop_.before_next();
    auto iterator = earlier ? std::move(++*earlier) : begin();
    has_ended_ = iterator == end();
    if (has_ended_) return nullptr;
    driven_.emplace(std::move(iterator));
    return &step_;
  }

  /// Ends the step now, with its report and any checkpoint. Call it if saved state changes before the next
  /// step is asked for. False if the run has ended.
  bool end_step() {
    if (has_ended_) return false;
    if (!loop_.end_step()) return driven_ && next() != nullptr;
    loop_.key_between_steps();
    return true;
  }

 private:
  using Iterator = detail::LoopIterator<Steps, Step<Batch>>;
  friend Iterator;
  friend class Run;

  Steps(detail::RunLoop& loop, Source&& source)
      : loop_(loop),
        source_(std::forward<Source>(source)),
        use_(loop.group(), source_, /*for_training=*/true),
        feed_(detail::any_source(source_), loop.group(), loop.read_options()),
        step_(loop, feed_) {
    loop.start(feed_);
    use_.begin();
    loop.start_reading(feed_);
  }

  Step<Batch>* advance() { return loop_.next_step() ? &step_ : nullptr; }

  void leave() noexcept {
    loop_.leave_loop();

    feed_.stop();
    use_.end();
  }

  detail::RunLoop& loop_;
  Source source_;  ///< A reference, unless a temporary was passed.
  detail::StreamUse use_;
  detail::Feed feed_;
  Step<Batch> step_;
  bool begun_ = false;
  bool has_ended_ = false;

  std::optional<Iterator> driven_;  ///< The loop that `next` is in.
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/run/step_inl.hpp>
#endif
