#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/progress.hpp>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <optional>

namespace lockstep::detail {

/// The fate of an epoch's last samples, when they do not fill a step. Every public option for that becomes
/// one of these.
enum class Tail {
  shorten,  ///< The step takes what is left.
  drop,     ///< There is no step.
  carry,    ///< The step is filled from the next epoch.
  pad,      ///< The step is filled with repeats, or with empty slots.
};

constexpr Tail tail_of(EpochEnd end) {
  return end == EpochEnd::drop ? Tail::drop : end == EpochEnd::carry ? Tail::carry : Tail::shorten;
}

constexpr Tail tail_of(Remainder remainder) {
  return remainder == Remainder::drop ? Tail::drop : remainder == Remainder::pad ? Tail::pad : Tail::shorten;
}

/// The fewest positions that an epoch must have left for a step of `size`.
constexpr std::int64_t fewest_for_step(Tail tail, std::int64_t size) { return tail == Tail::drop ? size : 1; }

/// The positions that a step of `size` takes when its epoch has `left`. 0 if there is no such step.
constexpr std::int64_t step_size(Tail tail, std::int64_t size, std::int64_t left) {
  if (left < fewest_for_step(tail, size)) return 0;
  return tail == Tail::shorten ? std::min(size, left) : size;
}

/// The steps of `size` that `count` positions make.
constexpr std::int64_t steps_in(Tail tail, std::int64_t size, std::int64_t count) {
  return count / size + (step_size(tail, size, count % size) > 0 ? 1 : 0);
}

/// A source, as a StepRule sees it.
/// - `left(at, most)`: the positions that the epoch has from `at` on, counting no further than `most`.
/// - `take(at, count)`: moves the position of `at`, and its epoch if that runs out. Returns the samples
/// taken.
/// - `epoch_start(at)`: the position at which the epoch of `at` begins.
template <class S>
concept StepSupply = requires(S& supply, Progress& at, std::int64_t count) {
  { supply.left(at, count) } -> std::same_as<std::int64_t>;
  { supply.take(at, count) } -> std::same_as<std::int64_t>;
  { supply.epoch_start(at) } -> std::same_as<std::int64_t>;
};

/// Decides the size of each step and the end of each epoch, for every kind of source. Stored runs depend on
/// it.
struct StepRule {
  const BatchSchedule& batch;
  Tail tail;
  std::optional<std::int64_t> max_steps_per_epoch;

  std::int64_t fewest(const Progress& at) const { return fewest_for_step(tail, batch.size_at(at.samples)); }

  /// True if the epoch of `at`, with `left` positions to go, has another step.
  bool has_step(const Progress& at, std::int64_t left) const {
    return left >= fewest(at) && at.steps_in_epoch < max_steps_per_epoch.value_or(max_count);
  }

  /// The step that follows `before`. If it is its epoch's last, it ends at the start of the next epoch.
  template <StepSupply Supply>
  PlannedStep next(const Progress& before, Supply&& supply) const {
    const auto wanted = batch.size_at(before.samples);
    auto after = before;
    const auto size = supply.take(after, tail == Tail::shorten ? supply.left(before, wanted) : wanted);
    ++after.steps;
    after.samples = add_product(before.samples, 1, size);
    after.steps_in_epoch = after.epoch == before.epoch ? before.steps_in_epoch + 1 : 0;
    if (!has_step(after, supply.left(after, fewest(after)))) {
      ++after.epoch;
      after.steps_in_epoch = 0;
      after.position = supply.epoch_start(after);
    }
    return {before, size, after};
  }
};

/// A dataset whose positions count on through its epochs. With no size it never ends.
struct DatasetSupply {
  std::optional<std::int64_t> size;

  std::int64_t left(const Progress& at, std::int64_t most = max_count) const {
    return size ? std::min(most, *size - at.position % *size) : most;
  }

  std::int64_t take(Progress& at, std::int64_t count) const {
    at.position = add_product(at.position, 1, count);
    if (size) at.epoch = std::max(at.epoch, at.position / *size);
    return count;
  }

  std::int64_t epoch_start(const Progress& at) const {
    return size ? add_product(0, at.epoch, *size) : at.position;
  }
};

}  // namespace lockstep::detail
