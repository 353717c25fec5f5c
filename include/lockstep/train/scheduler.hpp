#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/plan/detail/schedule_clock.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <functional>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

struct SchedulerState {
  int version = 3;
  detail::ClockState clock{};
  std::vector<double> peaks{};  ///< By parameter group.
  /// The rates for the next update, if a LibTorch scheduler or the program itself sets them.
  std::vector<double> rates{};
  std::int64_t torch_steps = 0;       ///< A LibTorch scheduler's own counter.
  std::vector<double> asked_peaks{};  ///< The peaks that the program started with.
  std::string schedule{};             ///< The schedule in words, for comparing.
  double factor = 1;                  ///< What a callable gave for the next update.
  double length = 0;  ///< Where the run ends on the schedule's clock, or 0 if that does not matter.

  void fields(auto&& field) {
    field("version", version);
    field("clock", clock);
    field("peaks", peaks);
    field("rates", rates);
    field("torch_steps", torch_steps);
    if (version < 2) return;
    field("asked_peaks", asked_peaks);
    field("schedule", schedule);
    if (version < 3) return;
    field("factor", factor);
    field("length", length);
    field("lead", clock.lead);
    field("lead_at_warmup_end", clock.lead_at_warmup_end);
    field("epochs", clock.epochs);
  }

  bool operator==(const SchedulerState&) const = default;
};

class AnySchedule;

namespace detail {

class ResumeChanges;

template <class S>
concept BuiltInSchedule =
    std::same_as<S, LrSchedule> || std::same_as<S, PlateauSchedule> || std::same_as<S, AnySchedule>;

template <class S>
concept MayFollowMetric = std::same_as<S, PlateauSchedule> || std::same_as<S, AnySchedule>;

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

/// A schedule, whatever its type. A callable multiplies `curve`, and a LibTorch scheduler replaces it.
struct ErasedSchedule {
  LrSchedule curve = constant();
  std::optional<PlateauSchedule> plateau{};
  std::function<double(const ScheduleClock&)> callable{};
  std::shared_ptr<torch::optim::LRScheduler> torch{};
  bool is_absent = false;  ///< True if the rates are the program's to set.
  Pace pace = Pace::update;
};

template <class S>
ErasedSchedule erase_schedule(S schedule) {
  if constexpr (std::same_as<S, AnySchedule>) {
    return std::move(schedule.erased_);
  } else if constexpr (std::same_as<S, LrSchedule>) {
    return {.curve = std::move(schedule)};
  } else if constexpr (std::same_as<S, PlateauSchedule>) {
    return {.plateau = schedule};
  } else {
    const auto held = std::make_shared<S>(std::move(schedule));
    if constexpr (TorchSchedule<S>) {
      torch::optim::LRScheduler& wrapped = *held;
      return {.torch = {held, &wrapped}};
    } else if constexpr (CountSchedule<S>) {
      return {.callable = [held](const ScheduleClock& clock) -> double { return (*held)(clock.count()); }};
    } else {
      return {.callable = [held](const ScheduleClock& clock) -> double { return (*held)(clock.reading()); }};
    }
  }
}

/// The work of a ProcessAwareScheduler, which has the contracts of these calls.
class Scheduler {
 public:
  Scheduler(Optimizers optimizers, ErasedSchedule schedule, const SchedulerOptions& options);
  Scheduler(const Scheduler&) = default;
  Scheduler(Scheduler&&) = default;
  Scheduler& operator=(const Scheduler&) = default;
  Scheduler& operator=(Scheduler&&) = default;
  ~Scheduler();

  const Layout& layout() const { return layout_; }
  const AppliedWork& applied() const { return clock_.state().applied; }

  void set_extent(const RunExtent& extent);
  void step(const AppliedWork& work, WorkOutcome outcome);
  void set_peaks(const std::vector<double>& peaks);
  bool observe(double metric);
  double lr() const;
  std::vector<double> rates() const;

  SchedulerState state() const;
  void restore(const SchedulerState& state, const std::vector<std::string>& allow_changes = {});

  void restore(const SchedulerState& state, ResumeChanges& changes);

  /// Refuses rates that the program has set over the schedule's, and a LibTorch scheduler that it has
  /// stepped.
  void require_own_rates() const;

  // For a Run. It compares its length itself, and its steps may have any number of updates.

  void follow_run(Pace pace, bool updates_end_run) { clock_.follow_run(pace, updates_end_run); }
  bool is_in_run() const { return clock_.is_in_run(); }
  Pace pace() const { return clock_.pace(); }

  /// Gives a further update of the step the same place in the run as the first.
  void begin_update();

  /// Counts the step's work once, unless all its updates were skipped.
  void end_step(const AppliedWork& work);

  void move_to(const Progress& progress);

 private:
  friend void restore_comparing(Scheduler& scheduler, const SchedulerState& state, ResumeChanges& changes) {
    scheduler.restore(state, changes);
  }

  std::string describe() const;
  void step_torch(std::int64_t ticks);
  /// Empty if the rates are those that the schedule set.
  std::vector<double> rates_set_by_hand() const;
  /// Does nothing unless there is one rate for each group.
  void set_rates(const std::vector<double>& rates);
  std::vector<torch::optim::OptimizerOptions*> groups() const;
  void apply();
  void apply_factor(double factor);

  Optimizers optimizers_;
  ScheduleClock clock_;
  std::function<double(const ScheduleClock&)> callable_;
  std::shared_ptr<torch::optim::LRScheduler> torch_;
  Layout layout_;
  std::vector<double> peaks_;
  std::vector<double> asked_peaks_;
  std::vector<double> scheduled_;  ///< The rates that the schedule set last.
  double factor_ = 1;              ///< What a callable gave last.
  bool is_absent_;
  unsigned torch_steps_ = 0;
  /// In a Run: what the step under way has added to the clock, once it has had an applied update.
  std::optional<AppliedWork> counted_in_step_;
  bool skipped_in_step_ = false;
  bool warned_of_zero_ = false;
};

}  // namespace detail

/// A schedule is one of ours; a `torch::optim::LRScheduler`, or `std::ref` of one; or a callable that returns
/// a factor of the peak, given the clock's count or the AppliedWork.
template <class S>
concept Schedule = detail::BuiltInSchedule<S> || detail::TorchSchedule<S> || detail::CountSchedule<S> ||
                   detail::WorkSchedule<S>;

/// What `per_step` and `per_epoch` return. Give it to `Run::attach`.
template <Schedule S>
struct PacedSchedule {
  S schedule;
  detail::Pace pace;
};

/// The schedule moves once with each step of the run, whatever becomes of the step's updates.
template <Schedule S>
PacedSchedule<S> per_step(S schedule) {
  return {std::move(schedule), detail::Pace::step};
}

/// The schedule moves once with each epoch of the run, as LibTorch's schedulers are usually stepped.
template <Schedule S>
PacedSchedule<S> per_epoch(S schedule) {
  return {std::move(schedule), detail::Pace::epoch};
}

/// One type for every schedule, paced or not, so that a flag can choose. By default it holds none, and the
/// rates are the program's to set.
class AnySchedule {
 public:
  AnySchedule() = default;
  template <Schedule S>
    requires(!std::same_as<S, AnySchedule>)
  AnySchedule(S schedule) : erased_(detail::erase_schedule(std::move(schedule))) {}
  template <Schedule S>
  AnySchedule(PacedSchedule<S> paced) : AnySchedule(std::move(paced.schedule)) {
    erased_.pace = paced.pace;
  }

  /// True for `reduce_on_plateau`, whose scheduler needs `report`.
  bool follows_metric() const { return erased_.plateau.has_value(); }

 private:
  template <class S>
  friend detail::ErasedSchedule detail::erase_schedule(S schedule);

  detail::ErasedSchedule erased_{.is_absent = true};
};

/// Sets the optimizers' rates from the work that they have applied, however many processes did it.
/// The rate that a parameter group has at construction is its peak.
template <Schedule S>
class ProcessAwareScheduler {
 public:
  using State = SchedulerState;

  ProcessAwareScheduler(Optimizers optimizers, S schedule, const SchedulerOptions& options = {})
      : core_(std::move(optimizers), unpaced(detail::erase_schedule(std::move(schedule))), options) {}

  /// Says how long the run is. Throws if the schedule needs more than that.
  void set_extent(const RunExtent& extent) { core_.set_extent(extent); }

  /// Call after the optimizer's step, with the work of all ranks together. Sets the rates for the next.
  void step(const AppliedWork& work = {.updates = 1}, WorkOutcome outcome = WorkOutcome::applied) {
    require_outside_run("step");
    core_.step(work, outcome);
  }

  /// Replaces the peak of every parameter group from the next update on. The schedule stays where it is.
  void set_peaks(const std::vector<double>& peaks) { core_.set_peaks(peaks); }

  /// Collective. Judges the mean of the ranks' metrics, so that all decide alike. True if the rate fell.
  template <detail::GathersNumbers Ranks>
  bool report(double metric, const Ranks& group)
    requires detail::MayFollowMetric<S>
  {
    const std::vector<double> all = group.all_gather(metric);
    // A metric that the ranks share keeps its bits, which a sum and a division would not.
    if (std::adjacent_find(all.begin(), all.end(), std::not_equal_to<>()) == all.end())
      return core_.observe(all[0]);
    return core_.observe(std::accumulate(all.begin(), all.end(), 0.0) / static_cast<double>(all.size()));
  }

  bool report(double metric)
    requires detail::MayFollowMetric<S>
  {
    detail::require<UsageError>(
        core_.layout().world_size == 1,
        "ProcessAwareScheduler: {} ranks could each decide differently; call report(metric, group)",
        core_.layout().world_size);
    return core_.observe(metric);
  }

  /// The first parameter group's rate for the next update.
  double lr() const { return core_.lr(); }

  /// The rate of every parameter group, in the order of the optimizers.
  std::vector<double> rates() const { return core_.rates(); }

  const AppliedWork& applied() const { return core_.applied(); }

  State state() const { return core_.state(); }

  /// The saved peaks replace the present ones, so the optimizer may be loaded before or after. Refuses a
  /// program that asks for other peaks, another schedule or a shorter run, unless "lr", "schedule" or
  /// "length" is named.
  void restore(const State& state, const std::vector<std::string>& allow_changes = {}) {
    require_outside_run("restore");
    core_.restore(state, allow_changes);
  }

 private:
  friend class Run;

  explicit ProcessAwareScheduler(detail::Scheduler core) : core_(std::move(core)) {}

  static detail::ErasedSchedule unpaced(detail::ErasedSchedule schedule) {
    detail::require(schedule.pace == detail::Pace::update,
                    "ProcessAwareScheduler: per_step and per_epoch are for a Run; leave them out, and call "
                    "step() as often as you want the schedule to move");
    return schedule;
  }

  void require_outside_run(const char* call) const {
    detail::require<UsageError>(
        !core_.is_in_run(), "ProcessAwareScheduler: the run moves this scheduler; remove the call of {}()",
        call);
  }

  friend void restore_comparing(ProcessAwareScheduler& scheduler, const State& state,
                                detail::ResumeChanges& changes) {
    scheduler.core_.restore(state, changes);
  }

  detail::Scheduler core_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/scheduler_inl.hpp>
#endif
