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
  /// The optimizers step fp32 copies of 16-bit parameters, so that small updates are not rounded away.
  bool master_weights = false;
};

/// What the updates of one model remember from step to step.
struct UpdateState {
  int version = 1;
  /// Losses are divided by this power of two before backward, so that an fp16 sum does not overflow.
  /// It is set from the first step that has weight, and is 0 until then.
  double nominal_weight = 0;
  std::int64_t non_finite_in_a_row = 0;
  LossScaler::State scaler{};

  void fields(auto&& field) {
    field("version", version);
    field("nominal_weight", nominal_weight);
    field("non_finite_in_a_row", non_finite_in_a_row);
    field("scaler", scaler);
  }
  bool operator==(const UpdateState&) const = default;
};

/// Why an update did not happen.
enum class Skip {
  none,
  no_weight,        ///< The micro-batches' weights add up to 0.
  non_finite,       ///< The loss or a gradient is infinite or NaN. In fp16, an overflow.
  requested,        ///< Some rank called `skip_update`.
  backward_failed,  ///< A backward threw on some rank, which caught the exception and went on.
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
