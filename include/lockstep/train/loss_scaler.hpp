#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>

namespace lockstep {

struct LossScalerOptions {
  double initial_scale = 65536;
  double growth_factor = 2;
  double backoff_factor = 0.5;
  std::int64_t growth_interval = 2000;  ///< Steps in a row without overflow before growth. 0: never grow.
  double min_scale = 1;                 ///< An overflow at this scale is an error. 0: no floor.
};

/// The factor that keeps fp16 gradients from underflowing: it backs off after an overflow and grows while
/// there is none. Above the floor it follows Python's `GradScaler` bit for bit. Needs no LibTorch.
class LossScaler {
 public:
  struct State {
    int version = 1;
    double scale = 0;
    std::int64_t good_steps = 0;  ///< Since the last overflow or growth.

    void fields(auto&& field) {
      field("version", version);
      field("scale", scale);
      field("good_steps", good_steps);
    }
    bool operator==(const State&) const = default;
  };

  explicit LossScaler(LossScalerOptions options = {});

  /// Multiply the loss by this before backward.
  double scale() const { return state_.scale; }

  /// Call once a step. Throws NumericError, and changes nothing, on an overflow at the floor.
  void update(bool overflowed);

  State state() const { return state_; }

  void restore(const State& state);

 private:
  static constexpr double largest_scale = std::numeric_limits<float>::max();

  /// The scale is always a float, so that a float tensor holds it exactly.
  static double to_float(double value) { return static_cast<float>(value); }

  LossScalerOptions options_;
  State state_;
};

inline LossScaler::LossScaler(LossScalerOptions options) : options_(options) {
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

inline void LossScaler::update(bool overflowed) {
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

inline void LossScaler::restore(const State& state) {
  detail::require_state_version("LossScaler", state.version, 1);
  detail::require(state.scale >= 0 && state.scale <= largest_scale && state.good_steps >= 0,
                  "LossScaler: the state has scale {} and {} good steps; give one that state() returned",
                  state.scale, state.good_steps);
  state_ = state;
}

}  // namespace lockstep
