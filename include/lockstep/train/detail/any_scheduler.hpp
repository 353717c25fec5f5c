#pragma once

#include <lockstep/model/model_ref.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/train/scheduler.hpp>

#include <utility>

namespace lockstep::detail {

/// A ProcessAwareScheduler, whatever the type of its schedule.
class AnyScheduler {
 public:
  AnyScheduler() = default;
  AnyScheduler(const AnyScheduler&) = delete;
  AnyScheduler& operator=(const AnyScheduler&) = delete;
  virtual ~AnyScheduler() = default;

  virtual void set_extent(const RunExtent& extent) = 0;
  virtual void step(const AppliedWork& work) = 0;
  virtual double lr() const = 0;
  virtual const AppliedWork& applied() const = 0;
  virtual SchedulerState state() const = 0;
  virtual void restore(const SchedulerState& state) = 0;
  virtual void restore(const SchedulerState& state, ResumeChanges& changes) = 0;

  friend void restore_comparing(AnyScheduler& scheduler, const SchedulerState& state,
                                ResumeChanges& changes) {
    scheduler.restore(state, changes);
  }
};

template <Schedule S>
class SchedulerOf final : public AnyScheduler {
 public:
  SchedulerOf(const Optimizers& optimizers, S schedule, const SchedulerOptions& options)
      : scheduler_(optimizers, std::move(schedule), options) {}

  ProcessAwareScheduler<S>& get() { return scheduler_; }

  void set_extent(const RunExtent& extent) override { scheduler_.set_extent(extent); }
  void step(const AppliedWork& work) override { scheduler_.step(work); }
  double lr() const override { return scheduler_.lr(); }
  const AppliedWork& applied() const override { return scheduler_.applied(); }
  SchedulerState state() const override { return scheduler_.state(); }
  void restore(const SchedulerState& state) override { scheduler_.restore(state); }
  void restore(const SchedulerState& state, ResumeChanges& changes) override {
    restore_comparing(scheduler_, state, changes);
  }

 private:
  ProcessAwareScheduler<S> scheduler_;
};

}  // namespace lockstep::detail
