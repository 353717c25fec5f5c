#pragma once

#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/checkpoint/detail/checkpoints.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/optimizers.hpp>

#include <memory>
#include <utility>

namespace lockstep {

LOCKSTEP_INLINE Checkpointer::Checkpointer(Group group, CheckpointOptions options)
    : checkpoints_(std::make_unique<detail::Checkpoints>(std::move(group), std::move(options),
                                                         detail::LoopOwner::program)) {}

LOCKSTEP_INLINE Checkpointer::Checkpointer(Checkpointer&&) noexcept = default;
LOCKSTEP_INLINE Checkpointer::~Checkpointer() = default;

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, const ModelRef& model,
                                       const Optimizers& optimizers) {
  registry().add_optimizers(name, model, optimizers);
}

LOCKSTEP_INLINE std::optional<std::int64_t> Checkpointer::resume(const RunSettings& settings) {
  const auto resumed = checkpoints_->resume([&](const RunSettings* /*stored*/) { return settings; });
  return resumed ? std::optional(resumed->step) : std::nullopt;
}

LOCKSTEP_INLINE bool Checkpointer::is_due(std::int64_t step) { return checkpoints_->is_due(step); }

LOCKSTEP_INLINE void Checkpointer::save(std::int64_t step, std::optional<double> score) {
  checkpoints_->save(step, score);
}

LOCKSTEP_INLINE void Checkpointer::wait() { checkpoints_->wait(); }

LOCKSTEP_INLINE detail::StateRegistry& Checkpointer::registry() { return checkpoints_->objects(); }

}  // namespace lockstep
