#pragma once

#include <lockstep/train/scheduler.hpp>
#include <lockstep/train/updater.hpp>

#include <memory>
#include <optional>
#include <string>

namespace lockstep {
namespace detail {

/// A model that a run trains, with its schedule's type erased.
struct Attached {
  Attached(std::string model_name, Updater model_updater)
      : name(std::move(model_name)), updater(std::move(model_updater)) {}
  Attached(const Attached&) = delete;
  Attached& operator=(const Attached&) = delete;
  virtual ~Attached() = default;

  virtual void set_extent(const RunExtent& extent) = 0;
  virtual void advance_schedule(const AppliedWork& work) = 0;
  virtual double lr() const = 0;
  virtual const AppliedWork& applied() const = 0;

  std::string name;
  Updater updater;
  bool warned_of_no_weight = false;

  // Within a step. Passes count from 1.
  std::int64_t last_backward_pass = 0;
  std::int64_t last_backward_micro_batch = -1;
  std::int64_t last_update_pass = 0;
  std::optional<UpdateResult> reduced;
};

template <Schedule S>
struct AttachedWith final : Attached {
  AttachedWith(std::string model_name, Updater model_updater, const Optimizers& optimizers, S schedule,
               const SchedulerOptions& options)
      : Attached(std::move(model_name), std::move(model_updater)),
        scheduler(optimizers, std::move(schedule), options) {}

  void set_extent(const RunExtent& extent) override { scheduler.set_extent(extent); }
  void advance_schedule(const AppliedWork& work) override { scheduler.step(work); }
  double lr() const override { return scheduler.lr(); }
  const AppliedWork& applied() const override { return scheduler.applied(); }

  ProcessAwareScheduler<S> scheduler;
};

class StepEngine;

}  // namespace detail

/// What `Run::attach` returns. It names the model in calls of a step, when a run has several.
class Trainee {
 public:
  const std::string& name() const { return attached_->name; }
  /// The work that its optimizers have applied, which skipped updates do not add to.
  const AppliedWork& applied() const { return attached_->applied(); }
  /// 1 unless the run is in fp16.
  double loss_scale() const { return attached_->updater.loss_scale(); }

 protected:
  explicit Trainee(std::shared_ptr<detail::Attached> attached) : attached_(std::move(attached)) {}

  std::shared_ptr<detail::Attached> attached_;
  friend detail::StepEngine;
};

/// A `Trainee` that remembers the type of its schedule.
template <Schedule S>
class ScheduledTrainee : public Trainee {
 public:
  /// The run steps it. It is here for reading rates and for feeding a plateau schedule.
  ProcessAwareScheduler<S>& scheduler() const {
    return static_cast<detail::AttachedWith<S>&>(*attached_).scheduler;
  }

 private:
  using Trainee::Trainee;
  friend class Run;
};

}  // namespace lockstep
