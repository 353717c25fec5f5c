#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep {

struct DescribeOptions {
  StepPlanOptions plan{};
  Amount length = epochs(1);
  std::optional<std::int64_t> micro_batch{};  ///< None: a step is one micro-batch.
  int world_size = 1;
  LrSchedule schedule = constant();
  double lr = 1;  ///< The optimizer's own rate.
  std::optional<std::int64_t> tokens_per_sample{};
};

/// What a run will do if no update is skipped: its batch sizes, accumulation, epochs and rates, with plots.
/// Steps count from 1, as in a log.
std::string describe_run(const DescribeOptions& options);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/plan/describe_inl.hpp>
#endif
