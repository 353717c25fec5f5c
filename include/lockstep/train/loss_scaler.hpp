#pragma once

#include <lockstep/core/state.hpp>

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

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/loss_scaler_inl.hpp>
#endif
