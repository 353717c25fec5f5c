#pragma once

#include <lockstep/train/loss_scaler.hpp>
#include <lockstep/train/metrics.hpp>

#include <cstdint>
#include <optional>

namespace lockstep {

struct UpdateOptions {
  /// Gradients whose joint 2-norm is larger are scaled down to it.
  std::optional<double> max_grad_norm{};
  /// Updates in a row that are skipped for a non-finite loss or gradient before `NumericError` is thrown.
  /// In fp16 the loss scaler's floor decides instead.
  std::int64_t max_non_finite = 10;
  /// Used in fp16 only.
  LossScalerOptions loss_scaler{};
};

/// Why an update did not happen.
enum class Skip {
  none,
  no_weight,   ///< The micro-batches' weights add up to 0.
  non_finite,  ///< The loss or a gradient is infinite or NaN. In fp16, an overflow.
  requested,   ///< Some rank called `skip_update`.
};

/// The same on every rank.
struct UpdateResult {
  Skip skip = Skip::none;
  double loss = 0;       ///< The sum of all losses over the sum of all weights.
  double weight = 0;     ///< That sum of weights.
  double grad_norm = 0;  ///< Before clipping.
  double lr = 0;         ///< Of the first parameter group, for this update.
  Metrics metrics{};     ///< What was added since the previous update.

  bool applied() const { return skip == Skip::none; }
};

}  // namespace lockstep
