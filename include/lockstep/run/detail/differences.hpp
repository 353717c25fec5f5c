// The differences at a resume that only a run can judge, since equal texts do not decide them.
#pragma once

#include <lockstep/checkpoint/options.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/contents.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/run/detail/settings.hpp>
#include <lockstep/run/options.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <vector>

namespace lockstep::detail {

/// A greater length is free. One that is not known to be greater is a difference.
inline void compare_length(const std::optional<Amount>& saved, const RunOptions& options,
                           const StepReader& reader, ResumeChanges& changes) {
  const auto& length = options.length;
  if (!length) return;
  if (saved && saved->unit == length->unit && saved->count <= length->count) return;
  if (saved && saved->unit != length->unit) {
    const auto steps_in = [&](Amount amount) {
      return reader.extent(amount, options.tokens_per_sample, {}).updates;
    };
    if (const auto before = steps_in(*saved), now = steps_in(*length); before && now && *before <= *now)
      return;
  }
  changes.compare("length", text_of(saved), text_of(length));
}

/// Only steps after the checkpoint's `step` can still be passed over. Earlier ranges are compared too, or the
/// next checkpoint would lose the record of them.
inline void compare_pass_over(const std::vector<StepRange>& saved, const std::vector<StepRange>& current,
                              std::int64_t step, ResumeChanges& changes) {
  const auto in_order = [](std::vector<StepRange> ranges) {
    std::ranges::sort(ranges, {}, &StepRange::first);
    return text_of(ranges);
  };
  changes.compare("pass_over", in_order(saved), in_order(current));
  for (const auto& range : current) {
    if (range.first > step ||
        std::ranges::any_of(saved, [&](const auto& old) { return old.contains(range.first); }))
      continue;
    changes.add_obstacle(
        fmt::format("pass_over begins at step {}, but the checkpoint was trained up to step {}; leave those "
                    "steps out of it, or "
                    "start from an earlier checkpoint with resume_from",
                    range.first, step));
  }
}

/// A program that computes its data may round them differently on another machine, or with other threads.
inline void compare_contents(const DataContents& saved, const DataContents& current, bool same_machine,
                             ResumeChanges& changes) {
  if (!saved.is_known() || !current.is_known() || saved.checksum == current.checksum) return;
  if (!same_machine && saved.differs_only_by_rounding(current)) return;
  changes.add("data", "the data have other values than those that the run was trained on");
}

}  // namespace lockstep::detail
