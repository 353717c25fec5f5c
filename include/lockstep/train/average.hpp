#pragma once

#include <lockstep/train/model_ref.hpp>

namespace lockstep {

/// Moves the parameters and buffers of `average` by `share` of the way to those of `model`, which has the
/// same names and shapes. A share of 1 copies. Buffers that hold no real numbers are copied. Not collective.
void average_weights(const ModelRef& average, const ModelRef& model, double share);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/average_inl.hpp>
#endif
