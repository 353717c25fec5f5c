#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/torch_loader.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/sampler.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>

namespace lockstep {

LOCKSTEP_INLINE TorchSampler::TorchSampler(SamplerOptions options, const BatchSchedule& batch) {
  options.sharding = Sharding::split_batches;
  shared_ = std::make_shared<Shared>(options);
  shared_->schedule = batch;
  shared_->done.schedule = batch.describe();
}

LOCKSTEP_INLINE TorchSampler::State TorchSampler::state() const {
  detail::require<UsageError>(!shared_->iterated_directly,
                              "TorchSampler: the loader fetches ahead, so its position is unknown; iterate "
                              "sampler.epoch_of(*loader) instead of *loader");
  return shared_->done;
}

LOCKSTEP_INLINE void TorchSampler::restore(const State& state) {
  detail::require_state_version("TorchSampler", state.version, 1);
  detail::require<UsageError>(!shared_->in_epoch_loop,
                              "TorchSampler: an epoch is being iterated; restore first");
  detail::require(state.schedule == shared_->done.schedule,
                  R"(TorchSampler: the state's batch schedule is "{}" and this one is "{}"; use the same)",
                  state.schedule, shared_->done.schedule);
  shared_->ahead.restore(state.sampler);
  shared_->done = state;
  shared_->iterated_directly = false;
}

LOCKSTEP_INLINE void TorchSampler::reset(std::optional<std::size_t>) {
  auto& shared = *shared_;
  if (shared.iterated_directly) {
    shared.done.sampler.position += shared.samples_ahead - shared.done.samples;
    shared.done.samples = shared.samples_ahead;
    shared.finish_epoch();
  }
  shared.iterated_directly = !shared.in_epoch_loop;
  shared.ahead.restore(shared.done.sampler);
  shared.samples_ahead = shared.done.samples;
  shared.fetched.clear();
  shared.drained = false;
}

LOCKSTEP_INLINE std::optional<TorchSampler::BatchRequestType> TorchSampler::next(std::size_t batch_size) {
  auto& shared = *shared_;
  if (shared.drained) return std::nullopt;

  auto batch = shared.ahead.next_batch(shared.size_of_next(static_cast<std::int64_t>(batch_size)));
  shared.drained = !batch;
  if (!batch) return std::nullopt;
  const auto step = shared.ahead.last_step();
  shared.samples_ahead += step.samples;
  const bool is_empty = batch->items.empty();
  if (is_empty) *batch = {.items = {0}, .padding = 1};
  if (shared.in_epoch_loop) shared.fetched.push_back({step, batch->padding, is_empty});
  return BatchRequestType{{batch->items.begin(), batch->items.end()}, shared.ahead.options().seed, *batch};
}

}  // namespace lockstep
