#pragma once

#include <lockstep/core/loop_iterator.hpp>
#include <lockstep/run/step_engine.hpp>

#include <functional>
#include <optional>

namespace lockstep {

/// One global batch. Iterate it for this rank's micro-batches, of which there may be none, then update.
/// It can be iterated again, for another model.
template <class Batch>
class Step {
 public:
  Step(const Step&) = delete;
  Step& operator=(const Step&) = delete;

  auto begin() {
    engine_.begin_pass();
    return Iterator(*this);
  }
  std::default_sentinel_t end() const { return {}; }

  /// From 1: the steps that are done once this one is.
  std::int64_t number() const { return engine_.fed().plan.after.steps; }
  /// From 0.
  std::int64_t epoch() const { return engine_.fed().plan.before.epoch; }
  bool ends_epoch() const { return engine_.fed().plan.after.epoch > epoch(); }
  /// Its samples, over all ranks.
  std::int64_t size() const { return engine_.fed().plan.size; }
  /// Samples that the epoch leaves unused, if this step ends it.
  std::int64_t left_unused() const { return engine_.fed().left_unused; }
  /// Over all ranks.
  std::int64_t micro_batches() const { return engine_.fed().micro_batches; }
  /// Which of those the loop is at, from 0.
  std::int64_t micro_batch_index() const { return engine_.micro_batch("micro_batch_index"); }

  /// Backward for a loss that is the mean over `weight` samples or tokens, as LibTorch's are by default.
  /// The step's loss is the weighted mean over all its micro-batches.
  void backward_mean(const at::Tensor& loss, const Number& weight) {
    engine_.backward(nullptr, detail::Form::weighted_mean, loss, weight);
  }
  void backward_mean(const Trainee& trainee, const at::Tensor& loss, const Number& weight) {
    engine_.backward(&trainee, detail::Form::weighted_mean, loss, weight);
  }
  /// Backward for a loss that is the sum over `weight` samples or tokens.
  void backward_sum(const at::Tensor& loss, const Number& weight) {
    engine_.backward(nullptr, detail::Form::weighted_sum, loss, weight);
  }
  void backward_sum(const Trainee& trainee, const at::Tensor& loss, const Number& weight) {
    engine_.backward(&trainee, detail::Form::weighted_sum, loss, weight);
  }

  /// Metrics of this micro-batch. The next update totals them over all ranks, returns and reports them.
  void add_mean(std::string_view name, const Number& mean, const Number& weight) {
    engine_.add(name, detail::Form::weighted_mean, mean, weight);
  }
  void add_sum(std::string_view name, const Number& value) {
    engine_.add(name, detail::Form::total, value, 0);
  }
  /// Reports a value that needs no totalling, as the main rank gives it.
  void log(std::string_view name, double value) { engine_.log(name, value); }

  /// Any rank may call this: the next update is then skipped on all.
  void skip_update() { engine_.votes.request_skip(); }

  /// Collective, and optional. Puts the step's unclipped gradients on the parameters, to be read or changed
  /// (alike on all ranks) before `update`.
  UpdateResult reduce() { return engine_.reduce(nullptr); }
  UpdateResult reduce(const Trainee& trainee) { return engine_.reduce(&trainee); }

  /// Collective: every rank must call this. Reduces, clips, steps the optimizer and the schedule, and
  /// clears the gradients.
  UpdateResult update() { return engine_.update(nullptr); }
  UpdateResult update(const Trainee& trainee) { return engine_.update(&trainee); }

 private:
  using Iterator = detail::LoopIterator<Step, Batch>;
  friend Iterator;
  template <class>
  friend class Steps;

  Step(detail::StepEngine& engine, std::function<Batch(std::int64_t)> fetch)
      : engine_(engine), fetch_(std::move(fetch)) {}

  Batch* advance() {
    batch_.reset();
    const auto local = engine_.next_micro_batch();
    if (!local) return nullptr;
    batch_.emplace(engine_.load([&] { return fetch_(*local); }));
    engine_.rekey_for_micro_batch();
    return &*batch_;
  }

  void leave() noexcept {
    batch_.reset();
    engine_.leave_pass();
  }

  detail::StepEngine& engine_;
  std::function<Batch(std::int64_t)> fetch_;
  std::optional<Batch> batch_;
};

}  // namespace lockstep
