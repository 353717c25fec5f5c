#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/plan/applied_work.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cmath>
#include <cstdint>
#include <optional>

namespace lockstep::detail {

/// The unit of applied work in which an amount is stated, if it is one.
inline std::optional<Unit> clock_unit(Unit unit) {
  if (unit == Unit::epochs || unit == Unit::fraction) return std::nullopt;
  return unit == Unit::steps ? Unit::updates : unit;
}

/// The member of an AppliedWork or a RunExtent that counts `unit`.
inline auto count_in(const auto& counts, Unit unit) {
  return unit == Unit::samples ? counts.samples : unit == Unit::tokens ? counts.tokens : counts.updates;
}

/// A point in a run, as a count of applied updates, samples or tokens.
struct Milestone {
  Unit unit = Unit::updates;
  double count = 0;

  double now(const AppliedWork& applied) const { return static_cast<double>(count_in(applied, unit)); }
};

/// Turns a schedule's amounts into milestones, in the preferred unit where there is a choice.
struct MilestoneFinder {
  const RunExtent* extent = nullptr;
  Unit preferred = Unit::updates;
  /// How far one update moves the clock of updates.
  double ticks_per_update = 1;

  std::optional<Milestone> run_end() const {
    for (const auto unit : {preferred, extent->unit, Unit::updates, Unit::samples, Unit::tokens}) {
      if (const auto count = count_in(*extent, unit)) return of_run(unit, *count);
    }
    return std::nullopt;
  }

  /// A fraction is one of `whole`, and is not rounded.
  std::optional<Milestone> find(const Amount& amount, const std::optional<Milestone>& whole) const {
    if (const auto unit = clock_unit(amount.unit)) return Milestone{*unit, static_cast<double>(amount.count)};
    if (amount.count == 0 && amount.fraction == 0) return Milestone{preferred, 0};
    if (amount.unit == Unit::fraction) {
      if (!whole) return std::nullopt;
      return Milestone{whole->unit, amount.fraction * whole->count};
    }
    const auto reached = extent->plan ? extent->plan->reaching(amount) : std::nullopt;
    if (!reached) return std::nullopt;
    return preferred == Unit::updates ? of_run(preferred, reached->steps)
                                      : of_run(Unit::samples, reached->samples);
  }

  Milestone of_run(Unit unit, std::int64_t count) const {
    const auto clock = clock_unit(unit).value_or(Unit::updates);
    return {clock, static_cast<double>(count) * (clock == Unit::updates ? ticks_per_update : 1)};
  }
};

/// Rounds up, but not for the error in a product such as 0.07 * 100.
inline double whole_count(double count) {
  const auto nearest = std::round(count);
  return std::abs(count - nearest) <= 1e-15 * count ? nearest : std::ceil(count);
}

}  // namespace lockstep::detail
