#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <string>
#include <utility>

namespace lockstep {

/// The global batch size of the next step, for a loop that grows its batch.
class RampupBatchManager {
 public:
  struct State {
    int version = 1;
    std::string schedule{};
    std::int64_t steps = 0;
    std::int64_t samples = 0;

    void fields(auto&& field) {
      field("version", version);
      field("schedule", schedule);
      field("steps", steps);
      field("samples", samples);
    }
    bool operator==(const State&) const = default;
  };

  /// Begins as if `steps_done` whole steps had been taken, without replaying them.
  explicit RampupBatchManager(BatchSchedule schedule, std::int64_t steps_done = 0);

  explicit RampupBatchManager(const RampOptions& ramp, std::int64_t steps_done = 0);

  const BatchSchedule& schedule() const { return plan_.options().batch; }
  std::int64_t batch_size() const { return schedule().size_at(samples_); }
  std::int64_t steps() const { return steps_; }
  std::int64_t samples() const { return samples_; }
  bool ramping() const { return samples_ < schedule().stages().back().from; }

  /// The whole steps that come before the final size, and the samples that they take.
  std::int64_t ramp_steps() const { return ramp_end().steps; }
  std::int64_t ramp_samples() const { return ramp_end().samples; }

  /// How many micro-batches this rank accumulates in the next step. Ranks differ by at most one.
  std::int64_t accumulation(std::int64_t micro_batch, const Layout& layout = {}) const;

  /// Call after each step, whether or not its update was applied.
  void update() { update(batch_size()); }

  /// For a step that took another number of samples over all ranks, such as an epoch's last.
  void update(std::int64_t samples);

  State state() const { return {.schedule = schedule().describe(), .steps = steps_, .samples = samples_}; }

  void restore(const State& state);

 private:
  Progress ramp_end() const { return *plan_.reaching(lockstep::samples(schedule().stages().back().from)); }

  StepPlan plan_;
  std::int64_t steps_;
  std::int64_t samples_;
};

inline RampupBatchManager::RampupBatchManager(BatchSchedule schedule, std::int64_t steps_done)
    : plan_({.batch = std::move(schedule)}),
      steps_(steps_done),
      samples_(plan_.after_steps(steps_done).samples) {}

inline RampupBatchManager::RampupBatchManager(const RampOptions& ramp, std::int64_t steps_done)
    : RampupBatchManager(BatchSchedule::ramp(ramp), steps_done) {}

inline std::int64_t RampupBatchManager::accumulation(std::int64_t micro_batch, const Layout& layout) const {
  detail::validate(layout, "RampupBatchManager");
  detail::require(micro_batch >= 1, "RampupBatchManager: micro_batch is {}; give 1 or more", micro_batch);
  return detail::share_of(detail::divide_up(batch_size(), micro_batch), layout.replica(), layout.replicas())
      .size();
}

inline void RampupBatchManager::update(std::int64_t samples) {
  detail::require(samples >= 0, "RampupBatchManager: the step took {} samples; give 0 or more", samples);
  samples_ = detail::add_product(samples_, 1, samples);
  ++steps_;
}

inline void RampupBatchManager::restore(const State& state) {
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
