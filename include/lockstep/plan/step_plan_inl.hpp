#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/plan/detail/step_rule.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <optional>
#include <utility>

namespace lockstep {

LOCKSTEP_INLINE StepPlan::StepPlan(StepPlanOptions options) : options_(std::move(options)) {
  const auto size = options_.dataset_size.value_or(detail::max_count);
  detail::require(size >= 1, "StepPlan: dataset_size is {}; give 1 or more", size);
  detail::require(step_limit() >= 1, "StepPlan: max_steps_per_epoch is {}; give 1 or more", step_limit());
  detail::require(options_.epoch_end != EpochEnd::drop || options_.batch.largest_size() <= size,
                  "StepPlan: EpochEnd::drop leaves no batch of {} in {} samples; use short_step or carry",
                  options_.batch.largest_size(), size);
}

LOCKSTEP_INLINE PlannedStep StepPlan::next(const Progress& before) const {
  const detail::StepRule rule{options_.batch, detail::tail_of(options_.epoch_end),
                              options_.max_steps_per_epoch};
  return rule.next(before, detail::DatasetSupply{options_.dataset_size});
}

LOCKSTEP_INLINE Progress StepPlan::after_steps(std::int64_t steps) const {
  detail::require(steps >= 0, "StepPlan: step is {}; give 0 or more", steps);
  auto progress = options_.start;
  while (progress.steps < steps) {
    fast_forward(progress, steps - progress.steps - 1);
    progress = next(progress).after;
  }
  return progress;
}

LOCKSTEP_INLINE PlannedStep StepPlan::at_position(std::int64_t position) const {
  detail::require(position >= 0 && position < detail::max_count, "StepPlan: position is {}; give 0 or more",
                  position);
  return at(first_reaching(&Progress::position, position + 1).steps - 1);
}

LOCKSTEP_INLINE std::optional<Progress> StepPlan::reaching(
    Amount amount, std::optional<std::int64_t> tokens_per_sample) const {
  if (amount.count < 0 || amount.unit == Unit::fraction) {
    detail::fail("StepPlan: the length is {}; give a count of 0 or more", to_string(amount));
  }
  detail::require(tokens_per_sample.value_or(1) >= 1, "StepPlan: tokens_per_sample is {}; give 1 or more",
                  tokens_per_sample.value_or(1));
  switch (amount.unit) {
    case Unit::samples:
      return first_reaching(&Progress::samples, amount.count);
    case Unit::tokens:
      if (!tokens_per_sample) return std::nullopt;
      return first_reaching(&Progress::samples, detail::divide_up(amount.count, *tokens_per_sample));
    case Unit::epochs:
      if (!options_.dataset_size && !options_.max_steps_per_epoch) return std::nullopt;
      return first_reaching(&Progress::epoch, amount.count);
    default:
      return after_steps(amount.count);
  }
}

LOCKSTEP_INLINE void StepPlan::take(Progress& progress, std::int64_t steps, std::int64_t size) const {
  progress.steps += steps;
  progress.steps_in_epoch += steps;
  progress.samples = detail::add_product(progress.samples, steps, size);
  progress.position = detail::add_product(progress.position, steps, size);
  if (const auto& dataset = options_.dataset_size; dataset && progress.position / *dataset > progress.epoch) {
    progress.epoch = progress.position / *dataset;
    progress.steps_in_epoch = progress.position % *dataset / size;
  }
}

LOCKSTEP_INLINE void StepPlan::fast_forward(Progress& progress, std::int64_t most) const {
  const auto& stages = options_.batch.stages();
  const auto stage = options_.batch.stage_at(progress.samples);
  const auto size = stages[stage].size;
  const auto stage_end = stage + 1 < stages.size() ? stages[stage + 1].from : detail::max_count;
  const auto samples_left = [&] { return stage_end - 1 - progress.samples; };
  const auto dataset = options_.dataset_size.value_or(detail::max_count);
  const auto steps_in = [&](std::int64_t samples) {
    return detail::steps_in(detail::tail_of(options_.epoch_end), size, samples);
  };
  const detail::DatasetSupply supply{options_.dataset_size};

  // Carried steps ignore the ends of epochs, so all steps of this stage are alike.
  if (options_.epoch_end == EpochEnd::carry && progress.steps_in_epoch == 0 &&
      step_limit() >= steps_in(dataset)) {
    return take(progress, std::min(most, samples_left() / size), size);
  }
  // From the start of an epoch, whole epochs within this stage are alike.
  if (progress.steps_in_epoch == 0 && supply.left(progress) == dataset) {
    const auto epoch_steps = std::min(steps_in(dataset), step_limit());
    const auto epoch_samples = epoch_steps > dataset / size ? dataset : epoch_steps * size;
    const auto epochs = std::min(most / epoch_steps, samples_left() / epoch_samples);
    progress.steps += epochs * epoch_steps;
    progress.samples += epochs * epoch_samples;
    progress.position =
        detail::add_product(progress.position, epochs, options_.dataset_size.value_or(epoch_samples));
    progress.epoch += epochs;
    most -= epochs * epoch_steps;
  }
  // Then the steps before the last of this epoch, which may be short or drop samples.
  const auto to_epoch_end = std::min(steps_in(supply.left(progress)), step_limit() - progress.steps_in_epoch);
  take(progress, std::min({most, samples_left() / size, to_epoch_end - 1}), size);
}

LOCKSTEP_INLINE Progress StepPlan::first_reaching(std::int64_t Progress::* count, std::int64_t target) const {
  if (target == 0) return {};
  auto start = options_.start;
  if (start.*count >= target) {
    if (count != &Progress::epoch) return start;
    // Where an epoch ended before the start is not known, so earlier epochs are taken to be alike.
    const auto& size = options_.dataset_size;
    const double done = size ? static_cast<double>(start.position) / static_cast<double>(*size)
                             : static_cast<double>(start.epoch);
    const auto part = [&](std::int64_t all) {
      return std::llround(static_cast<double>(all) * static_cast<double>(target) / done);
    };
    return {.steps = part(start.steps),
            .samples = part(start.samples),
            .position = part(start.position),
            .epoch = target};
  }
  auto too_few = start.steps;
  auto enough = too_few + 1;
  while (after_steps(enough).*count < target) {
    too_few = enough;
    enough = detail::add_product(1, enough, 2);
  }
  while (enough - too_few > 1) {
    const auto middle = too_few + (enough - too_few) / 2;
    (after_steps(middle).*count < target ? too_few : enough) = middle;
  }
  return after_steps(enough);
}

LOCKSTEP_INLINE RunExtent StepPlan::extent(Amount length,
                                           std::optional<std::int64_t> tokens_per_sample) const {
  RunExtent extent{.plan = *this};
  if (const auto end = reaching(length, tokens_per_sample)) {
    extent.updates = end->steps;
    extent.samples = end->samples;
    if (tokens_per_sample) extent.tokens = detail::add_product(0, end->samples, *tokens_per_sample);
  }
  if (length.unit == Unit::samples || length.unit == Unit::tokens) {
    extent.unit = length.unit;
    (length.unit == Unit::samples ? extent.samples : extent.tokens) = length.count;
  }
  return extent;
}

}  // namespace lockstep
