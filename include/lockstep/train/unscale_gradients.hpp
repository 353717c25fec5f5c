#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/train/loss_scaler.hpp>
#include <lockstep/train/optimizers.hpp>

namespace lockstep {

/// Divides the gradients by the scale, and returns whether any overflowed on any rank. If so, skip the
/// update; either way, pass the answer to `scaler.update`. Call it once a step, before clipping.
/// Collective: every rank must call this. Makes the host wait for the device once.
[[nodiscard]] bool unscale_gradients(const Optimizers& optimizers, const LossScaler& scaler,
                                     const Group& group);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/unscale_gradients_inl.hpp>
#endif
