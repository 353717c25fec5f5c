#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/progress.hpp>

#include <cstdint>
#include <optional>

namespace lockstep {

struct StepPlanOptions {
  std::optional<std::int64_t> dataset_size{};  ///< None: the data never ends.
  BatchSchedule batch = 1;
  EpochEnd epoch_end = EpochEnd::short_step;
  std::optional<std::int64_t> max_steps_per_epoch{};
  /// The progress of a run that came so far under other options. Queries then cover the steps from there on.
  Progress start{};
};

struct RunExtent;

/// Which positions each step takes. Nothing here depends on the layout, and no query replays steps.
class StepPlan {
 public:
  explicit StepPlan(StepPlanOptions options);

  const StepPlanOptions& options() const { return options_; }

  PlannedStep next(const Progress& before) const;

  /// Steps count from 0.
  PlannedStep at(std::int64_t step) const { return next(after_steps(step)); }

  Progress after_steps(std::int64_t steps) const;

  /// The step that takes `position`, or whose epoch's end leaves it out.
  PlannedStep at_position(std::int64_t position) const;

  /// The progress at which `amount` is first reached if no update is skipped, where the plan can tell.
  std::optional<Progress> reaching(Amount amount, std::optional<std::int64_t> tokens_per_sample = {}) const;

  /// What is known of a run of that length.
  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample = {}) const;

 private:
  std::int64_t step_limit() const { return options_.max_steps_per_epoch.value_or(detail::max_count); }

  /// Takes steps of one size, none of which leaves samples out.
  void take(Progress& progress, std::int64_t steps, std::int64_t size) const;

  /// Takes up to `most` steps at once, all within the present stage of the batch schedule. The steps that end
  /// a stage or an epoch are left to `next`.
  void fast_forward(Progress& progress, std::int64_t most) const;

  Progress first_reaching(std::int64_t Progress::* count, std::int64_t target) const;

  StepPlanOptions options_;
};

/// The length of a run in each unit that is known.
struct RunExtent {
  std::optional<std::int64_t> updates{};
  std::optional<std::int64_t> samples{};
  std::optional<std::int64_t> tokens{};
  /// The unit that schedules follow when they name none of their own.
  Unit unit = Unit::updates;
  /// The plan, which converts `epochs(n)` to steps and samples.
  std::optional<StepPlan> plan{};
  /// The batch or the data changed on the way, so schedules measure how far the run is in samples, not
  /// updates.
  bool by_samples = false;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/plan/step_plan_inl.hpp>
#endif
