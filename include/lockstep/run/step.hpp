#pragma once

#include <lockstep/detail/base/loop_iterator.hpp>
#include <lockstep/detail/loading/tensor_visitor.hpp>
#include <lockstep/detail/step/control_message.hpp>
#include <lockstep/detail/step/run_step.hpp>
#include <lockstep/run/step_totals.hpp>
#include <lockstep/run/trainee.hpp>
#include <lockstep/train/number.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <iterator>
#include <optional>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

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

}  // namespace lockstep
