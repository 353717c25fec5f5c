#pragma once

#include <lockstep/plan/applied_work.hpp>
#include <lockstep/train/scheduler.hpp>

#include <memory>
#include <string>
#include <utility>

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

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/trainee_inl.hpp>
#endif
