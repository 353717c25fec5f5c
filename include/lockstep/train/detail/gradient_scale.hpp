#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/train/loss_scaler.hpp>
#include <lockstep/train/update.hpp>

#include <cmath>
#include <cstdint>
#include <string>
#include <utility>

namespace lockstep::detail {

/// The factor that a model's losses are multiplied by before backward, and how it answers non-finite
/// gradients.
class GradientScale {
 public:
  /// `expected_weight` is that of a micro-batch, and counts until one has been seen.
  GradientScale(std::string name, const UpdateOptions& options, bool loss_scaling, double expected_weight)
      : name_(std::move(name)),
        scaler_(options.loss_scaler),
        loss_scaling_(loss_scaling),
        max_non_finite_(options.max_non_finite),
        expected_weight_(expected_weight) {
    require(max_non_finite_ >= 0, "{}: max_non_finite is {}; give 0 or more", name_, max_non_finite_);
  }

  double loss_scale() const { return loss_scaling_ ? scaler_.scale() : 1; }
  /// Multiplies a summed loss before backward.
  double before_backward() const { return loss_scale() / nominal_weight(); }
  /// Turns the summed gradients into those of the mean loss.
  double after_reduction(double total_weight) const {
    return nominal_weight() / (loss_scale() * total_weight);
  }

  /// Sets the nominal weight. Only the first call has an effect.
  void observe_weight(double per_micro_batch) {
    if (nominal_weight_ == 0) nominal_weight_ = power_of_two_in(per_micro_batch);
  }

  /// Counts an update. Throws NumericError when too many in a row were not finite.
  void count(const UpdateResult& result, const std::string& origin) {
    if (!result.applied() && result.skip != Skip::non_finite) return;
    if (loss_scaling_) return scaler_.update(!result.applied());
    non_finite_in_a_row_ = result.applied() ? 0 : non_finite_in_a_row_ + 1;
    require<NumericError>(
        non_finite_in_a_row_ <= max_non_finite_,
        "{}: the loss is {}{} and the gradient norm {}, not finite for {} updates in a row; the "
        "weights are those from before. Lower the learning rate, or raise max_non_finite",
        name_, result.loss, origin, result.grad_norm, non_finite_in_a_row_);
  }

  UpdateState state() const {
    return {.nominal_weight = nominal_weight_,
            .non_finite_in_a_row = non_finite_in_a_row_,
            .scaler = scaler_.state()};
  }

  void restore(const UpdateState& state) {
    require_state_version(name_, state.version, 1);
    require(state.nominal_weight >= 0 && std::isfinite(state.nominal_weight),
            "{}: the saved nominal weight is {}; resume from an undamaged checkpoint", name_,
            state.nominal_weight);
    scaler_.restore(state.scaler);
    nominal_weight_ = state.nominal_weight;
    non_finite_in_a_row_ = state.non_finite_in_a_row;
  }

 private:
  static double power_of_two_in(double value) { return std::ldexp(1.0, std::ilogb(value)); }

  double nominal_weight() const {
    return nominal_weight_ > 0 ? nominal_weight_ : power_of_two_in(expected_weight_);
  }

  std::string name_;
  LossScaler scaler_;
  bool loss_scaling_;
  std::int64_t max_non_finite_;
  double expected_weight_;
  double nominal_weight_ = 0;
  std::int64_t non_finite_in_a_row_ = 0;
};

}  // namespace lockstep::detail
