#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/state.hpp>
#include <lockstep/detail/base/checks.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/schedule/schedule_clock.hpp>
#include <lockstep/detail/step/schedule_traits.hpp>
#include <lockstep/detail/step/torch_optim.hpp>
#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/plateau.hpp>
#include <lockstep/plan/scheduler_options.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/train/optimizers.hpp>

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <utility>
#include <vector>

namespace lockstep {

/// One of ours; a `torch::optim::LRScheduler`, or `std::ref` of one; or a callable that returns a factor of
/// the peak, given the clock's count or the AppliedWork.
template <class S>
concept Schedule = detail::BuiltInSchedule<S> || detail::TorchSchedule<S> || detail::CountSchedule<S> ||
                   detail::WorkSchedule<S>;

struct SchedulerState {
  int version = 1;
  detail::ClockState clock{};
  std::vector<double> peaks{};   ///< By parameter group.
  std::vector<double> rates{};   ///< For a LibTorch scheduler, which builds on the last ones.
  std::int64_t torch_steps = 0;  ///< That scheduler's own counter.

  void fields(auto&& field) {
    field("version", version);
    field("clock", clock);
    field("peaks", peaks);
    field("rates", rates);
    field("torch_steps", torch_steps);
  }
  bool operator==(const SchedulerState&) const = default;
};

/// Sets the optimizers' rates from the work that they have applied, however many processes did it.
/// The rate that a parameter group has at construction is its peak.
template <Schedule S>
class ProcessAwareScheduler {
 public:
  using State = SchedulerState;

  ProcessAwareScheduler(Optimizers optimizers, S schedule, const SchedulerOptions& options = {})
      : optimizers_(std::move(optimizers)),
        schedule_(std::move(schedule)),
        clock_(make_clock(schedule_, options)),
        world_size_(options.layout.world_size),
        peaks_(rates()) {
    detail::require(!peaks_.empty(), "ProcessAwareScheduler: the optimizer has no parameter group; add one");
    detail::require(
        !detail::TorchSchedule<S> || options.clock == LrClock::updates ||
            options.clock == LrClock::per_process,
        "ProcessAwareScheduler: a LibTorch scheduler cannot count samples or tokens; use a callable");
    clock_.require_peak(*std::max_element(peaks_.begin(), peaks_.end()));
    apply();
  }

  /// Says how long the run is. Throws if the schedule needs more than that.
  void set_extent(const RunExtent& extent) {
    clock_.set_extent(extent);
    apply();
  }

  /// Call after the optimizer's step, with the work of all ranks together. Sets the rates for the next.
  void step(const AppliedWork& work = {.updates = 1}, WorkOutcome outcome = WorkOutcome::applied) {
    const auto ticks = clock_.step(work, outcome);
    if constexpr (detail::TorchSchedule<S>) {
      for (std::int64_t tick = 0; tick < ticks; ++tick) torch_scheduler().step();
    }
    if (ticks > 0) apply();
  }

  /// Collective. Judges the mean of the ranks' metrics, so that all decide alike. True if the rate fell.
  template <detail::GathersNumbers Ranks>
  bool report(double metric, const Ranks& group)
    requires std::same_as<S, PlateauSchedule>
  {
    const std::vector<double> all = group.all_gather(metric);
    // A metric that the ranks share keeps its bits, which a sum and a division would not.
    if (std::adjacent_find(all.begin(), all.end(), std::not_equal_to<>()) == all.end())
      return observe(all[0]);
    return observe(std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size()));
  }

  bool report(double metric)
    requires std::same_as<S, PlateauSchedule>
  {
    detail::require<UsageError>(world_size_ == 1,
                                "ProcessAwareScheduler: {} ranks could each decide differently; call "
                                "report(metric, group)",
                                world_size_);
    return observe(metric);
  }

  /// The first parameter group's rate for the next update.
  double lr() const {
    clock_.require_resolved();
    return rates().front();
  }

  /// The rate of every parameter group, in the order of the optimizers.
  std::vector<double> rates() const {
    std::vector<double> all;
    for (const auto* options : groups()) all.push_back(options->get_lr());
    return all;
  }

  const AppliedWork& applied() const { return clock_.state().applied; }

  State state() const {
    State state{.clock = clock_.state(), .peaks = peaks_};
    if constexpr (detail::TorchSchedule<S>) {
      state.rates = rates();
      state.torch_steps = detail::TorchStepCount::of(torch_scheduler());
    }
    return state;
  }

  /// The saved peaks replace the present ones, so the optimizer may be loaded before or after.
  void restore(const State& state) {
    detail::require_state_version("ProcessAwareScheduler", state.version, 1);
    detail::require(state.peaks.size() == peaks_.size(),
                    "ProcessAwareScheduler: the state has {} parameter groups and the optimizers have {}; "
                    "build them as when it was saved",
                    state.peaks.size(), peaks_.size());
    detail::require(
        state.rates.size() == (detail::TorchSchedule<S> ? peaks_.size() : 0),
        "ProcessAwareScheduler: only one of the state and the schedule is a LibTorch scheduler's; "
        "use the schedule that it was saved with");
    clock_.restore(state.clock);
    peaks_ = state.peaks;
    if constexpr (detail::TorchSchedule<S>) {
      detail::TorchStepCount::of(torch_scheduler()) = static_cast<unsigned>(state.torch_steps);
      const auto all = groups();
      for (std::size_t i = 0; i < state.rates.size(); ++i) all[i]->set_lr(state.rates[i]);
    }
    apply();
  }

 private:
  static detail::ScheduleClock make_clock(const S& schedule, const SchedulerOptions& options) {
    if constexpr (detail::BuiltInSchedule<S>) {
      return {schedule, options};
    } else {
      return {constant(), options};
    }
  }

  torch::optim::LRScheduler& torch_scheduler() const { return schedule_; }

  std::vector<torch::optim::OptimizerOptions*> groups() const {
    std::vector<torch::optim::OptimizerOptions*> all;
    for (auto* optimizer : optimizers_) {
      for (auto& group : optimizer->param_groups()) all.push_back(&group.options());
    }
    return all;
  }

  bool observe(double metric) {
    const auto before = rates();
    const bool reduced = clock_.report(metric);
    apply();
    return reduced && rates() != before;
  }

  double factor() {
    double value = 1;
    if constexpr (detail::CountSchedule<S>) {
      value = schedule_(clock_.count());
    } else if constexpr (detail::WorkSchedule<S>) {
      value = schedule_(clock_.reading());
    }
    detail::require(value >= 0 && std::isfinite(value),
                    "ProcessAwareScheduler: the schedule gives {} at {}; return a finite factor of 0 or more",
                    value, clock_.count());
    return value;
  }

  void apply() {
    if (detail::TorchSchedule<S> || !clock_.resolved()) return;
    const auto all = groups();
    detail::require<UsageError>(all.size() == peaks_.size(),
                                "ProcessAwareScheduler: there were {} parameter groups and now are {}; add "
                                "them all before making the scheduler",
                                peaks_.size(), all.size());
    const auto scale = factor();
    const auto momentum = clock_.momentum();
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (momentum) detail::set_momentum(*all[i], *momentum);
      all[i]->set_lr(scale * clock_.rate(peaks_[i]));
    }
  }

  Optimizers optimizers_;
  mutable S schedule_;  // LibTorch's counter can be reached only through a mutable scheduler.
  detail::ScheduleClock clock_;
  int world_size_;
  std::vector<double> peaks_;
};

}  // namespace lockstep
