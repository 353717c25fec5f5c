#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/text.hpp>
#include <lockstep/detail/order/step_order.hpp>
#include <lockstep/detail/step/run_state.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/run/options.hpp>

#include <algorithm>
#include <cstdint>

namespace lockstep::detail {

/// Fits a resumed run's position to its steps, if the settings that decide them have changed.
inline void replan(RunState& state, const NamedTexts& saved, const NamedTexts& current,
                   const StepOrder& order) {
  const auto changed = [&](const char* name) { return find_text(saved, name) != find_text(current, name); };
  const auto names = {"batch", "dataset size", "epoch_end", "max_steps_per_epoch", "tokens_per_sample",
                      "ranks", "imbalance"};
  if (std::ranges::none_of(names, changed)) return;

  // Only in one order over a dataset does the position count the earlier epochs too.
  const auto size = parse_integer<std::int64_t>(find_text(saved, "dataset size").value_or(""));
  auto progress = state.progress;
  if (size > 0 && !find_text(saved, "ranks")) progress.position %= *size;
  state.progress = state.replanned_at = order.carry_over(progress);
  state.tokens_at_replanning = state.tokens;
}

/// What is done plus what is left.
inline RunExtent extent_of(const RunOptions& options, const RunState& state, const StepOrder& order) {
  if (!options.length) return {};
  const auto length = *options.length;
  const auto& per_sample = options.tokens_per_sample;
  const auto& start = state.replanned_at;
  if (start.steps == 0) return order.extent(length, per_sample, {});

  auto planned = length;
  if (length.unit == Unit::tokens && per_sample) {
    planned =
        samples(start.samples +
                divide_up(std::max<std::int64_t>(length.count - state.tokens_at_replanning, 0), *per_sample));
  }
  auto extent = order.extent(planned, per_sample, start);
  if (length.unit == Unit::tokens) {
    extent.unit = Unit::tokens;
    extent.tokens = length.count;
  } else if (per_sample && extent.samples) {
    extent.tokens = add_product(state.tokens_at_replanning, *extent.samples - start.samples, *per_sample);
  }
  extent.by_samples = length.unit != Unit::steps && length.unit != Unit::updates;
  return extent;
}

}  // namespace lockstep::detail
