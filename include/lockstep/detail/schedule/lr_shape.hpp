#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/plan/curve.hpp>

#include <cstdint>
#include <optional>

namespace lockstep::detail {

enum class LrKind { constant, polynomial, restarts, waves, inverse_sqrt, stable_decay, one_cycle };

struct LrShape {
  const char* name = "";
  LrKind kind = LrKind::constant;
  Amount warmup = updates(0);
  std::optional<Amount> end{};
  std::optional<Amount> decay_length{};  ///< The length of the decay, or its timescale.
  double min_lr = 0;
  double min_factor = 0;
  double warmup_from = 0;
  Curve warmup_curve = Curve::linear;
  Curve decay_curve = Curve::cosine;
  double cycles = 1;
  double power = 1;
  std::int64_t model_size = 0;  ///< Above 0 for Noam.
  bool three_phase = false;
  std::optional<MomentumRange> momentum{};
};

inline const LrShape& validated_shape(const LrShape& shape) {
  const auto check = [&](const char* option, const Amount& amount, bool may_be_zero) {
    const auto value = amount.unit == Unit::fraction ? amount.fraction : static_cast<double>(amount.count);
    require((may_be_zero ? value >= 0 : value > 0) && amount.fraction <= 1,
            "{}: {} is {}; give {}, and no fraction above 1", shape.name, option, to_string(amount),
            may_be_zero ? "0 or more" : "more than 0");
  };
  const bool stable = shape.kind == LrKind::stable_decay;
  check("warmup", shape.warmup, true);
  if (shape.end) check("end", *shape.end, false);
  if (shape.decay_length) check(stable ? "decay" : "timescale", *shape.decay_length, stable);
  require(shape.min_lr >= 0, "{}: min_lr is {}; give 0 or more", shape.name, shape.min_lr);
  require(shape.min_factor >= 0 && shape.min_factor <= 1, "{}: min_factor is {}; give 0 to 1", shape.name,
          shape.min_factor);
  require(shape.min_lr == 0 || shape.min_factor == 0, "{}: min_lr is {} and min_factor is {}; give one",
          shape.name, shape.min_lr, shape.min_factor);
  require(shape.warmup_from >= 0 && shape.warmup_from <= 1, "{}: warmup_from is {}; give 0 to 1", shape.name,
          shape.warmup_from);
  if (shape.end && shape.end->unit == shape.warmup.unit) {
    require(shape.warmup.count < shape.end->count || shape.warmup.fraction < shape.end->fraction,
            "{}: the warmup is {} and the end {}; end after the warmup", shape.name, to_string(shape.warmup),
            to_string(*shape.end));
  }
  return shape;
}

}  // namespace lockstep::detail
