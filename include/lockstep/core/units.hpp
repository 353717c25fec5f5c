#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <string>

namespace lockstep {

enum class Unit {
  steps,     ///< Global batches taken from the data, whether or not they led to an update.
  updates,   ///< Steps that the optimizer applied.
  samples,   ///< Across all ranks.
  tokens,    ///< Across all ranks.
  epochs,    ///< Passes over the whole dataset.
  fraction,  ///< A share of the whole run.
};

/// A quantity of training with its unit. No unit depends on the number of ranks.
struct Amount {
  Unit unit = Unit::steps;
  std::int64_t count = 0;  ///< For every unit but `fraction`.
  double fraction = 0;     ///< For `fraction`.

  bool operator==(const Amount&) const = default;
};

constexpr Amount steps(std::int64_t count) { return {.unit = Unit::steps, .count = count}; }
constexpr Amount updates(std::int64_t count) { return {.unit = Unit::updates, .count = count}; }
constexpr Amount samples(std::int64_t count) { return {.unit = Unit::samples, .count = count}; }
constexpr Amount tokens(std::int64_t count) { return {.unit = Unit::tokens, .count = count}; }
constexpr Amount epochs(std::int64_t count) { return {.unit = Unit::epochs, .count = count}; }
constexpr Amount fraction(double of_run) { return {.unit = Unit::fraction, .fraction = of_run}; }

/// An amount as it is written in code: "steps(4000)".
inline std::string to_string(const Amount& amount) {
  constexpr const char* names[] = {"steps", "updates", "samples", "tokens", "epochs"};
  if (amount.unit == Unit::fraction) return fmt::format("fraction({})", amount.fraction);
  return fmt::format("{}({})", names[static_cast<int>(amount.unit)], amount.count);
}

}  // namespace lockstep
