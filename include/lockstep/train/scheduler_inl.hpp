#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/model/detail/torch_scheduler.hpp>
#include <lockstep/plan/detail/schedule_clock.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/train/scheduler.hpp>

#include <c10/util/ScopeExit.h>
#include <c10/util/Type.h>
#include <torch/optim/adam.h>
#include <torch/optim/adamw.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/rmsprop.h>
#include <torch/optim/sgd.h>

#include <algorithm>
#include <cmath>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline void set_momentum(torch::optim::OptimizerOptions& options, double momentum) {
  if (auto* sgd = dynamic_cast<torch::optim::SGDOptions*>(&options)) {
    sgd->momentum(momentum);
  } else if (auto* rmsprop = dynamic_cast<torch::optim::RMSpropOptions*>(&options)) {
    rmsprop->momentum(momentum);
  } else if (auto* adam = dynamic_cast<torch::optim::AdamOptions*>(&options)) {
    std::get<0>(adam->betas()) = momentum;
  } else if (auto* adamw = dynamic_cast<torch::optim::AdamWOptions*>(&options)) {
    std::get<0>(adamw->betas()) = momentum;
  } else {
    fail("one_cycle: only SGD, RMSprop, Adam and AdamW have a momentum; give .momentum = std::nullopt");
  }
}

inline constexpr std::string_view torch_schedule_prefix = "LibTorch's ";

/// What a state of either version says of the scheduler that saved it.
struct SavedSchedule {
  bool from_torch;
  bool has_schedule;  ///< True if the state has the schedule's description.
  std::vector<double> asked_peaks;

  explicit SavedSchedule(const SchedulerState& state) {
    has_schedule = state.version >= 2 && !state.schedule.empty();
    from_torch = has_schedule ? state.schedule.starts_with(torch_schedule_prefix) : !state.rates.empty();
    asked_peaks = has_schedule ? state.asked_peaks : state.peaks;
  }
};

LOCKSTEP_INLINE Scheduler::Scheduler(Optimizers optimizers, ErasedSchedule schedule,
                                     const SchedulerOptions& options)
    : optimizers_(std::move(optimizers)),
      clock_(schedule.plateau ? ScheduleClock(*schedule.plateau, options)
                              : ScheduleClock(schedule.curve, options)),
      callable_(std::move(schedule.callable)),
      torch_(std::move(schedule.torch)),
      layout_(options.layout),
      peaks_(rates()),
      asked_peaks_(peaks_),
      is_absent_(schedule.is_absent),
      torch_steps_(torch_ ? TorchStepCount::of(*torch_) : 0) {
  require(!peaks_.empty(), "ProcessAwareScheduler: the optimizer has no parameter group; add one");
  require(!torch_ || options.clock == LrClock::updates || options.clock == LrClock::per_process,
          "ProcessAwareScheduler: a LibTorch scheduler cannot count samples or tokens; use a callable");
  clock_.require_peak(*std::max_element(peaks_.begin(), peaks_.end()));
  apply();
}

LOCKSTEP_INLINE Scheduler::~Scheduler() = default;

LOCKSTEP_INLINE void Scheduler::set_extent(const RunExtent& extent) {
  const auto by_hand = rates_set_by_hand();
  clock_.set_extent(extent);
  // A callable may read state that has changed since it gave this update's factor.
  callable_&& applied().updates > 0 ? apply_factor(factor_) : apply();
  set_rates(by_hand);
}

LOCKSTEP_INLINE void Scheduler::step(const AppliedWork& work, WorkOutcome outcome) {
  if (outcome == WorkOutcome::applied) require_own_rates();
  const auto ticks = clock_.step(work, outcome);
  if (outcome != WorkOutcome::applied) {
    skipped_in_step_ = true;
    return;
  }
  counted_in_step_ = work;
  if (ticks == 0 || is_absent_) return;
  const auto used = rates();
  step_torch(ticks);
  apply();
  if (all_zero(used) && all_zero(rates()) && layout_.rank == 0 && !std::exchange(warned_of_zero_, true)) {
    warn(
        "ProcessAwareScheduler: the rate is 0 at update {} and the next, so nothing is learned; the peak "
        "is {} and the schedule {}. Give a rate above 0, or a schedule that ends later",
        clock_.state().applied.updates, rates_text(peaks_), describe());
  }
}

LOCKSTEP_INLINE void Scheduler::require_own_rates() const {
  require<UsageError>(!torch_ || TorchStepCount::of(*torch_) == torch_steps_,
                      "ProcessAwareScheduler: the program has stepped the LibTorch scheduler, which this "
                      "steps too; remove that call, and in a run wrap it in per_epoch to move once an epoch");
  if (const auto by_hand = rates_set_by_hand(); !by_hand.empty()) {
    fail<UsageError>(
        "ProcessAwareScheduler: the rate was set to {} where the schedule has {}; call set_peaks to scale "
        "the schedule, or leave the schedule out",
        rates_text(by_hand), rates_text(scheduled_));
  }
}

LOCKSTEP_INLINE void Scheduler::begin_update() {
  require_own_rates();
  if (!counted_in_step_ || counted_in_step_->updates == 0) return;
  const auto counted = std::exchange(*counted_in_step_, {});
  clock_.add_lead({-counted.updates, -counted.samples, -counted.tokens});
  apply();
}

LOCKSTEP_INLINE void Scheduler::end_step(const AppliedWork& work) {
  const auto counted = std::exchange(counted_in_step_, std::nullopt);
  const bool only_skipped = std::exchange(skipped_in_step_, false) && !counted;
  if (only_skipped || counted == work) return;
  const auto [updates, samples, tokens] = counted.value_or(AppliedWork());
  clock_.add_lead({work.updates - updates, work.samples - samples, work.tokens - tokens});
  apply();
}

LOCKSTEP_INLINE void Scheduler::move_to(const Progress& progress) {
  const bool is_new_epoch = progress.epoch != clock_.state().epochs;
  const auto ticks = clock_.move_to(progress);
  step_torch(ticks);
  if (ticks != 0 || (is_new_epoch && clock_.counts(Unit::epochs))) apply();
}

LOCKSTEP_INLINE void Scheduler::step_torch(std::int64_t ticks) {
  if (!torch_) return;
  for (; ticks > 0; --ticks) torch_->step();
  torch_steps_ = TorchStepCount::of(*torch_);
}

LOCKSTEP_INLINE void Scheduler::set_peaks(const std::vector<double>& peaks) {
  require(peaks.size() == peaks_.size() &&
              std::ranges::all_of(peaks, [](double peak) { return peak >= 0 && std::isfinite(peak); }),
          "ProcessAwareScheduler: the peaks are {}; give {}, one for each parameter group and none below 0",
          rates_text(peaks), peaks_.size());
  if (torch_ || is_absent_) {
    auto scaled = rates();
    for (std::size_t i = 0; i < scaled.size() && i < peaks.size(); ++i)
      scaled[i] = peaks_[i] > 0 && scaled[i] != peaks_[i] ? scaled[i] * (peaks[i] / peaks_[i]) : peaks[i];
    set_rates(scaled);
  }
  peaks_ = peaks;
  apply();
}

LOCKSTEP_INLINE bool Scheduler::observe(double metric) {
  require<UsageError>(clock_.follows_metric(),
                      "ProcessAwareScheduler: only reduce_on_plateau takes a metric; call report only if the "
                      "schedule follows_metric()");
  const auto before = rates();
  const bool reduced = clock_.report(metric);
  apply();
  return reduced && rates() != before;
}

LOCKSTEP_INLINE double Scheduler::lr() const {
  clock_.require_resolved();
  return rates().front();
}

LOCKSTEP_INLINE std::vector<double> Scheduler::rates() const {
  std::vector<double> all;
  for (const auto* options : groups()) all.push_back(options->get_lr());
  return all;
}

LOCKSTEP_INLINE SchedulerState Scheduler::state() const {
  SchedulerState state{.clock = clock_.state(),
                       .peaks = peaks_,
                       .rates = torch_ || is_absent_ ? rates() : std::vector<double>(),
                       .torch_steps = torch_steps_,
                       .asked_peaks = asked_peaks_,
                       .schedule = describe(),
                       .factor = factor_,
                       .length = is_in_run() ? 0 : clock_.run_end()};
  return state;
}

LOCKSTEP_INLINE void Scheduler::restore(const SchedulerState& state,
                                        const std::vector<std::string>& allow_changes) {
  const auto before = this->state();
  const auto asked = asked_peaks_;
  ResumeChanges unreported, changes(allow_changes);
  // An optimizer that was loaded before this was made gave it the saved rates as peaks.
  if (const auto saved = SavedSchedule(state).asked_peaks; saved.size() == asked.size()) {
    asked_peaks_ = saved;
    const auto keep_request = c10::make_scope_exit([&] {
      if (rates() != asked) asked_peaks_ = asked;
    });
    restore(state, unreported);
  }
  restore(state, changes);
  changes.check_names({}, {});
  try {
    changes.throw_if_refused("ProcessAwareScheduler: cannot restore this state", /*has_flag=*/false);
  } catch (const OptionError&) {
    asked_peaks_ = asked;
    restore(before, unreported);
    throw;
  }
  if (layout_.rank == 0) changes.report();
}

LOCKSTEP_INLINE void Scheduler::restore(const SchedulerState& state, ResumeChanges& changes) {
  require_state_version("ProcessAwareScheduler", state.version, 3);
  const auto [from_torch, has_schedule, asked_before] = SavedSchedule(state);
  clock_.restore(state.clock);
  if (state.peaks.size() == peaks_.size()) peaks_ = state.peaks;
  apply();
  if (torch_)
    torch_steps_ = TorchStepCount::of(*torch_) =
        static_cast<unsigned>(from_torch ? state.torch_steps : state.clock.ticks);
  if (torch_ || is_absent_) set_rates(peaks_);

  // Before version 3, a run with no schedule had a constant one.
  const bool had_none = is_absent_ && state.version < 3 && state.schedule == "constant()";
  const auto kind = [](bool is_torch) { return is_torch ? "one of LibTorch's" : "none of LibTorch's"; };
  const bool other_schedule = has_schedule
                                  ? !had_none && changes.compare("schedule", state.schedule, describe())
                                  : changes.compare("schedule", kind(from_torch), kind(torch_ != nullptr));
  if (callable_ && !other_schedule && state.version >= 3) apply_factor(state.factor);
  if (!other_schedule || (from_torch && torch_)) set_rates(state.rates);
  if (!scheduled_.empty()) scheduled_ = rates();
  if (const auto end = clock_.run_end(); !is_in_run() && !other_schedule && end > 0 && end < state.length)
    changes.compare("length", fmt::to_string(state.length), fmt::to_string(end));

  for (const auto* optimizer : optimizers_) {
    changes.withdraw("lr", optimizer);
    if (!clock_.momentum()) continue;
    for (const auto* name : {"momentum", "beta1"}) changes.withdraw(name, optimizer);
  }
  if (changes.compare("lr", rates_text(asked_before), rates_text(asked_peaks_))) set_peaks(asked_peaks_);
}

/// A callable is known only by what it gives now.
LOCKSTEP_INLINE std::string Scheduler::describe() const {
  if (is_absent_) return "none";
  const auto* wrapped = torch_.get();
  const auto text = wrapped != nullptr
                        ? std::string(torch_schedule_prefix) + c10::demangle(typeid(*wrapped).name())
                    : callable_ ? fmt::format("a callable that gives {}", callable_(clock_))
                                : clock_.describe();
  return pace() == Pace::update ? text : text + (pace() == Pace::step ? " per step" : " per epoch");
}

LOCKSTEP_INLINE std::vector<double> Scheduler::rates_set_by_hand() const {
  auto now = rates();
  if (now.size() != scheduled_.size() || now == scheduled_) now.clear();
  return now;
}

LOCKSTEP_INLINE void Scheduler::set_rates(const std::vector<double>& rates) {
  const auto all = groups();
  for (std::size_t i = 0; all.size() == rates.size() && i < all.size(); ++i) all[i]->set_lr(rates[i]);
}

LOCKSTEP_INLINE std::vector<torch::optim::OptimizerOptions*> Scheduler::groups() const {
  std::vector<torch::optim::OptimizerOptions*> all;
  for (auto* optimizer : optimizers_) {
    for (auto& group : optimizer->param_groups()) all.push_back(&group.options());
  }
  return all;
}

LOCKSTEP_INLINE void Scheduler::apply() {
  if (!torch_ && !is_absent_ && clock_.resolved()) apply_factor(callable_ ? callable_(clock_) : 1);
}

LOCKSTEP_INLINE void Scheduler::apply_factor(double factor) {
  const auto all = groups();
  require<UsageError>(all.size() == peaks_.size(),
                      "ProcessAwareScheduler: there were {} parameter groups and now are {}; add "
                      "them all before making the scheduler",
                      peaks_.size(), all.size());

  require(factor >= 0 && std::isfinite(factor),
          "ProcessAwareScheduler: the schedule gives {} at {}; return a finite factor of 0 or more", factor,
          clock_.count());
  factor_ = factor;
  const auto momentum = clock_.momentum();
  for (std::size_t i = 0; i < all.size(); ++i) {
    if (momentum) set_momentum(*all[i], *momentum);
    all[i]->set_lr(factor_ * clock_.rate(peaks_[i]));
  }
  scheduled_ = rates();
}

}  // namespace lockstep::detail
