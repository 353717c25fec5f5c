#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cmath>
#include <cstdint>
#include <optional>

namespace lockstep {

/// What the optimizer has applied, across all ranks. A skipped step is not in it.
struct AppliedWork {
  std::int64_t updates = 0;
  std::int64_t samples = 0;
  std::int64_t tokens = 0;

  void fields(auto&& field) {
    field("updates", updates);
    field("samples", samples);
    field("tokens", tokens);
  }
  bool operator==(const AppliedWork&) const = default;
};

namespace detail {

/// The unit of applied work in which an amount is stated, if it is one.
inline std::optional<Unit> clock_unit(Unit unit) {
  if (unit == Unit::epochs || unit == Unit::fraction) return std::nullopt;
  return unit == Unit::steps ? Unit::updates : unit;
}

/// The member of an AppliedWork or a RunExtent that counts `unit`.
inline auto count_in(const auto& counts, Unit unit) {
  return unit == Unit::samples ? counts.samples : unit == Unit::tokens ? counts.tokens : counts.updates;
}

/// A reading of the clock of updates, samples or tokens.
struct Mark {
  Unit unit = Unit::updates;
  double count = 0;

  double now(const AppliedWork& applied) const { return static_cast<double>(count_in(applied, unit)); }
};

/// Turns a schedule's amounts into marks, in the preferred unit where there is a choice.
struct MarkFinder {
  const RunExtent* extent = nullptr;
  Unit preferred = Unit::updates;
  /// How far one update moves the clock of updates.
  double ticks_per_update = 1;

  std::optional<Mark> run_end() const {
    for (const auto unit : {preferred, extent->unit, Unit::updates, Unit::samples, Unit::tokens}) {
      if (const auto count = count_in(*extent, unit)) return of_run(unit, *count);
    }
    return std::nullopt;
  }

  /// A fraction is one of `whole`, and is not rounded.
  std::optional<Mark> find(const Amount& amount, const std::optional<Mark>& whole) const {
    if (const auto unit = clock_unit(amount.unit)) return Mark{*unit, static_cast<double>(amount.count)};
    if (amount.count == 0 && amount.fraction == 0) return Mark{preferred, 0};
    if (amount.unit == Unit::fraction) {
      if (!whole) return std::nullopt;
      return Mark{whole->unit, amount.fraction * whole->count};
    }
    const auto reached = extent->plan ? extent->plan->reaching(amount) : std::nullopt;
    if (!reached) return std::nullopt;
    return preferred == Unit::updates ? of_run(preferred, reached->steps)
                                      : of_run(Unit::samples, reached->samples);
  }

  Mark of_run(Unit unit, std::int64_t count) const {
    const auto clock = clock_unit(unit).value_or(Unit::updates);
    return {clock, static_cast<double>(count) * (clock == Unit::updates ? ticks_per_update : 1)};
  }
};

/// Rounds up, but not for the error in a product such as 0.07 * 100.
inline double whole_count(double count) {
  const auto nearest = std::round(count);
  return std::abs(count - nearest) <= 1e-15 * count ? nearest : std::ceil(count);
}

}  // namespace detail
}  // namespace lockstep
