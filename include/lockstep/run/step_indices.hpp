#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/dataset.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/reading.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/run/detail/loop.hpp>
#include <lockstep/run/options.hpp>

#include <cstdint>
#include <utility>
#include <vector>

namespace lockstep {

/// The indices of the samples in the step with that number, in the order of its micro-batches. It loads
/// nothing. If the batch or the data has changed at a resume, `start` is the run's progress just after that.
template <Dataset Source>
std::vector<std::int64_t> step_indices(Source& dataset, const RunOptions& options, std::int64_t number,
                                       const Progress& start = {}) {
  detail::require(number > start.steps, "step_indices: the step is {}; give {} or more", number,
                  start.steps + 1);
  detail::require(
      options.loader.reading == Reading::global,
      "step_indices: under Reading::per_rank a step depends on the layout; use step.indices() in the loop");
  const auto batches = detail::read_options_of_stored_run(options);
  detail::validate_batch_options(batches);
  const auto reader = detail::SourceOf<Source>(dataset).make_reader(Group::single(), batches);
  reader->start(detail::plan_of(batches, detail::sample_count(dataset), start).after_steps(number - 1));
  return std::move(reader->read()->indices);
}

}  // namespace lockstep
