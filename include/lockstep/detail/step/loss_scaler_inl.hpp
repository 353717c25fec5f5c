#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/checks.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/train/loss_scaler.hpp>

#include <algorithm>
#include <cmath>

namespace lockstep {

LOCKSTEP_INLINE LossScaler::LossScaler(LossScalerOptions options) : options_(options) {
  detail::require(options.initial_scale <= largest_scale && to_float(options.initial_scale) > 0,
                  "LossScaler: initial_scale is {}; give a positive number that a float can hold",
                  options.initial_scale);
  detail::require(options.growth_factor > 1 && std::isfinite(options.growth_factor),
                  "LossScaler: growth_factor is {}; give a finite number above 1", options.growth_factor);
  detail::require(options.backoff_factor > 0 && options.backoff_factor < 1,
                  "LossScaler: backoff_factor is {}; give a number between 0 and 1", options.backoff_factor);
  detail::require(options.growth_interval >= 0,
                  "LossScaler: growth_interval is {}; give a number of steps, or 0 for no growth",
                  options.growth_interval);
  detail::require(options.min_scale >= 0 && options.min_scale <= options.initial_scale,
                  "LossScaler: min_scale is {}; give 0 to initial_scale, {}", options.min_scale,
                  options.initial_scale);
  state_.scale = to_float(options.initial_scale);
}

LOCKSTEP_INLINE void LossScaler::update(bool overflowed) {
  if (overflowed) {
    const double floor = to_float(options_.min_scale);
    detail::require<NumericError>(
        floor == 0 || state_.scale > floor,
        "LossScaler: gradients are not finite even at the lowest loss scale, {}, so the model has diverged "
        "or its forward pass overflows; lower the learning rate, use bf16, or lower min_scale",
        state_.scale);
    state_.scale = std::max(to_float(state_.scale * options_.backoff_factor), floor);
    state_.good_steps = 0;
  } else if (++state_.good_steps >= options_.growth_interval && options_.growth_interval > 0) {
    const double grown = state_.scale * options_.growth_factor;
    if (grown <= largest_scale) state_.scale = to_float(grown);
    state_.good_steps = 0;
  }
}

LOCKSTEP_INLINE void LossScaler::restore(const State& state) {
  detail::require_state_version("LossScaler", state.version, 1);
  detail::require(state.scale >= 0 && state.scale <= largest_scale && state.good_steps >= 0,
                  "LossScaler: the state has scale {} and {} good steps; give one that state() returned",
                  state.scale, state.good_steps);
  state_ = state;
}

}  // namespace lockstep
