#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/state.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/plan/detail/schedule_clock.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <c10/util/Type.h>
#include <fmt/format.h>
#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

template <class S>
concept BuiltInSchedule = std::same_as<S, LrSchedule> || std::same_as<S, PlateauSchedule>;

template <class S>
concept TorchSchedule =
    std::derived_from<std::remove_reference_t<std::unwrap_reference_t<S>>, torch::optim::LRScheduler>;

template <class S>
concept CountSchedule = std::is_invocable_r_v<double, S&, std::int64_t>;

template <class S>
concept WorkSchedule = std::is_invocable_r_v<double, S&, const AppliedWork&>;

/// A `Group`, or whatever stands for one in a program with collectives of its own.
template <class Ranks>
concept GathersNumbers = requires(const Ranks& group, double value) {
  { group.all_gather(value) } -> std::convertible_to<std::vector<double>>;
};

/// LibTorch's schedulers have no way to save or load their counter.
struct TorchStepCount : torch::optim::LRScheduler {
  static unsigned& of(torch::optim::LRScheduler& scheduler) {
    return scheduler.*&TorchStepCount::step_count_;
  }
};

void set_momentum(torch::optim::OptimizerOptions& options, double momentum);

}  // namespace detail

struct SchedulerState {
  int version = 2;
  detail::ClockState clock{};
  std::vector<double> peaks{};  ///< By parameter group.
  /// For the next update, if a LibTorch scheduler or the program itself has set them.
  std::vector<double> rates{};
  std::int64_t torch_steps = 0;       ///< A LibTorch scheduler's own counter.
  std::vector<double> asked_peaks{};  ///< Those that the program started with.
  std::string schedule{};             ///< In words, for comparing.

  void fields(auto&& field) {
    field("version", version);
    field("clock", clock);
    field("peaks", peaks);
    field("rates", rates);
    field("torch_steps", torch_steps);
    if (version < 2) return;
    field("asked_peaks", asked_peaks);
    field("schedule", schedule);
  }

  bool operator==(const SchedulerState&) const = default;
};

/// One of ours; a `torch::optim::LRScheduler`, or `std::ref` of one; or a callable that returns a factor of
/// the peak, given the clock's count or the AppliedWork.
template <class S>
concept Schedule = detail::BuiltInSchedule<S> || detail::TorchSchedule<S> || detail::CountSchedule<S> ||
                   detail::WorkSchedule<S>;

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
        layout_(options.layout),
        peaks_(rates()),
        asked_peaks_(peaks_) {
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
    const auto by_hand = rates_set_by_hand();
    clock_.set_extent(extent);
    apply();
    set_rates(by_hand);
  }

  /// Call after the optimizer's step, with the work of all ranks together. Sets the rates for the next.
  void step(const AppliedWork& work = {.updates = 1}, WorkOutcome outcome = WorkOutcome::applied) {
    const auto ticks = clock_.step(work, outcome);
    if (ticks == 0) return;
    const auto used = rates();
    if (!rates_set_by_hand().empty() && is_first(warned_of_hand_)) {
      detail::warn(
          "ProcessAwareScheduler: the rate was set to {} where the schedule has {}, which lasts one update; "
          "for a lasting change call set_peaks, and for a schedule of your own give a callable",
          detail::rates_text(used), detail::rates_text(scheduled_));
    }
    if constexpr (detail::TorchSchedule<S>) {
      for (std::int64_t tick = 0; tick < ticks; ++tick) torch_scheduler().step();
    }
    apply();
    if (detail::all_zero(used) && detail::all_zero(rates()) && is_first(warned_of_zero_)) {
      detail::warn(
          "ProcessAwareScheduler: the rate is 0 at update {} and the next, so nothing is learned; the peak "
          "is {} and the schedule {}. Give a rate above 0, or a schedule that ends later",
          applied().updates, detail::rates_text(peaks_), describe());
    }
  }

  /// Replaces the peak of every parameter group from the next update on. The schedule stays where it is.
  void set_peaks(const std::vector<double>& peaks) {
    detail::require(
        peaks.size() == peaks_.size() &&
            std::ranges::all_of(peaks, [](double peak) { return peak >= 0 && std::isfinite(peak); }),
        "ProcessAwareScheduler: the peaks are {}; give {}, one for each parameter group and none below 0",
        detail::rates_text(peaks), peaks_.size());
    if constexpr (detail::TorchSchedule<S>) {
      auto scaled = rates();
      for (std::size_t i = 0; i < scaled.size() && i < peaks.size(); ++i)
        scaled[i] = peaks_[i] > 0 ? scaled[i] * (peaks[i] / peaks_[i]) : peaks[i];
      set_rates(scaled);
    }
    peaks_ = peaks;
    apply();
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
    detail::require<UsageError>(layout_.world_size == 1,
                                "ProcessAwareScheduler: {} ranks could each decide differently; call "
                                "report(metric, group)",
                                layout_.world_size);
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
    State state{.clock = clock_.state(),
                .peaks = peaks_,
                .rates = rates_set_by_hand(),
                .asked_peaks = asked_peaks_,
                .schedule = describe()};
    if constexpr (detail::TorchSchedule<S>) {
      state.rates = rates();
      state.torch_steps = detail::TorchStepCount::of(torch_scheduler());
    }
    return state;
  }

  /// The saved peaks replace the present ones, so the optimizer may be loaded before or after. Warns if the
  /// program asks for other peaks or another schedule than it did.
  void restore(const State& state) {
    detail::ResumeChanges changes;
    const auto made_with = asked_peaks_;
    restore(state, changes);
    // An optimizer that was loaded before this was made gave it the saved rates as peaks.
    if (layout_.rank == 0 && rates() != made_with) changes.tell();
  }

 private:
  friend void restore_comparing(ProcessAwareScheduler& scheduler, const State& state,
                                detail::ResumeChanges& changes) {
    scheduler.restore(state, changes);
  }

  void restore(const State& state, detail::ResumeChanges& changes) {
    detail::require_state_version("ProcessAwareScheduler", state.version, 2);
    const bool compares = state.version >= 2 && !state.schedule.empty();
    const bool from_torch = compares ? state.schedule.starts_with(torch_prefix) : !state.rates.empty();
    const auto& asked_before = compares ? state.asked_peaks : state.peaks;
    detail::require(
        (state.peaks.size() == peaks_.size() && asked_before.size() == peaks_.size()) || changes.allows("lr"),
        "ProcessAwareScheduler: the state has {} parameter groups and the optimizers have {}; "
        "build them as when it was saved, or name 'lr' in allow_changes",
        state.peaks.size(), peaks_.size());
    detail::require(
        (from_torch == detail::TorchSchedule<S> &&
         (!from_torch || state.rates.size() == state.peaks.size())) ||
            changes.allows("schedule"),
        "ProcessAwareScheduler: only one of the state and the schedule is a LibTorch scheduler's; "
        "use the schedule that it was saved with, or name 'schedule' in allow_changes");

    clock_.restore(state.clock);
    const bool same_groups = state.peaks.size() == peaks_.size();
    if (same_groups) peaks_ = state.peaks;
    apply();
    if constexpr (detail::TorchSchedule<S>) {
      detail::TorchStepCount::of(torch_scheduler()) =
          static_cast<unsigned>(from_torch ? state.torch_steps : state.clock.ticks);
      if (!from_torch) set_rates(peaks_);
    }
    if (from_torch == detail::TorchSchedule<S>) set_rates(state.rates);

    for (const auto* optimizer : optimizers_) {
      changes.withdraw("lr", optimizer);
      if (!clock_.momentum()) continue;
      for (const auto* name : {"momentum", "beta1"}) changes.withdraw(name, optimizer);
    }
    if (changes.decide({"lr", "the peak lr", detail::rates_text(asked_before),
                        detail::rates_text(asked_peaks_), detail::Otherwise::keep_saved})) {
      set_peaks(asked_peaks_);
    } else {
      asked_peaks_ = asked_before;
    }
    if (compares)
      changes.decide(
          {"schedule", "the schedule", state.schedule, describe(), detail::Otherwise::take_effect});
  }

  static constexpr std::string_view torch_prefix = "LibTorch's ";

  /// Of a callable, all that is known is what it gave last.
  std::string describe() const {
    if constexpr (detail::TorchSchedule<S>) {
      const auto& scheduler = torch_scheduler();
      return std::string(torch_prefix) + c10::demangle(typeid(scheduler).name());
    } else if constexpr (detail::BuiltInSchedule<S>) {
      return clock_.describe();
    } else {
      return fmt::format("a callable that gives {}", factor_);
    }
  }

  bool is_first(bool& warned) const { return layout_.rank == 0 && !std::exchange(warned, true); }

  /// Empty if the rates are those that the schedule set.
  std::vector<double> rates_set_by_hand() const {
    auto now = rates();
    if (now.size() != scheduled_.size() || now == scheduled_) now.clear();
    return now;
  }

  /// Does nothing unless there is one for each group.
  void set_rates(const std::vector<double>& rates) {
    const auto all = groups();
    for (std::size_t i = 0; all.size() == rates.size() && i < all.size(); ++i) all[i]->set_lr(rates[i]);
  }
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
    factor_ = factor();
    const auto momentum = clock_.momentum();
    for (std::size_t i = 0; i < all.size(); ++i) {
      if (momentum) detail::set_momentum(*all[i], *momentum);
      all[i]->set_lr(factor_ * clock_.rate(peaks_[i]));
    }
    scheduled_ = rates();
  }

  Optimizers optimizers_;
  mutable S schedule_;  // LibTorch's counter can be reached only through a mutable scheduler.
  detail::ScheduleClock clock_;
  Layout layout_;
  std::vector<double> peaks_;
  std::vector<double> asked_peaks_;
  std::vector<double> scheduled_;  ///< The rates that the schedule set last.
  double factor_ = 1;              ///< What a callable gave last.
  bool warned_of_hand_ = false;
  bool warned_of_zero_ = false;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/scheduler_inl.hpp>
#endif
