#pragma once

namespace lockstep {

/// How a rate falls from 1 to 0 as p goes from 0 to 1. A warmup is its mirror image.
enum class Curve {
  linear,          ///< 1 - p
  cosine,          ///< (1 + cos(pi p)) / 2
  one_minus_sqrt,  ///< 1 - sqrt(p)
  exponential,     ///< 2^(1 - p) - 1
};

struct MomentumRange {
  double low = 0.85;  ///< At the peak rate.
  double high = 0.95;
};

}  // namespace lockstep
