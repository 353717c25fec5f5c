#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/detail/base/checks.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/rampup.hpp>

#include <cstdint>
#include <utility>

namespace lockstep {

LOCKSTEP_INLINE RampupBatchManager::RampupBatchManager(BatchSchedule schedule, std::int64_t steps_done)
    : plan_({.batch = std::move(schedule)}),
      steps_(steps_done),
      samples_(plan_.after_steps(steps_done).samples) {}

LOCKSTEP_INLINE RampupBatchManager::RampupBatchManager(const RampOptions& ramp, std::int64_t steps_done)
    : RampupBatchManager(BatchSchedule::ramp(ramp), steps_done) {}

LOCKSTEP_INLINE std::int64_t RampupBatchManager::accumulation(std::int64_t micro_batch,
                                                              const Layout& layout) const {
  detail::validate(layout, "RampupBatchManager");
  detail::require(micro_batch >= 1, "RampupBatchManager: micro_batch is {}; give 1 or more", micro_batch);
  return detail::share_of(detail::divide_up(batch_size(), micro_batch), layout.replica(), layout.replicas())
      .size();
}

LOCKSTEP_INLINE void RampupBatchManager::update(std::int64_t samples) {
  detail::require(samples >= 0, "RampupBatchManager: the step took {} samples; give 0 or more", samples);
  samples_ = detail::add_product(samples_, 1, samples);
  ++steps_;
}

LOCKSTEP_INLINE void RampupBatchManager::restore(const State& state) {
  detail::require_state_version("RampupBatchManager", state.version, 1);
  detail::require(state.schedule == schedule().describe(),
                  R"(RampupBatchManager: the state's schedule is "{}" and this one is "{}"; keep the same )"
                  "global sizes",
                  state.schedule, schedule().describe());
  detail::require(state.steps >= 0 && state.samples >= 0,
                  "RampupBatchManager: the state has {} steps and {} samples; take it from state()",
                  state.steps, state.samples);
  steps_ = state.steps;
  samples_ = state.samples;
}

}  // namespace lockstep
