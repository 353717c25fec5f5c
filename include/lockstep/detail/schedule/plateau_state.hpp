#pragma once

#include <lockstep/core/better.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/plan/plateau.hpp>

#include <algorithm>
#include <cmath>
#include <cstdint>

namespace lockstep::detail {

inline void validate_plateau(const PlateauOptions& options) {
  require(options.factor > 0 && options.factor < 1, "reduce_on_plateau: factor is {}; stay between 0 and 1",
          options.factor);
  require(options.patience >= 0 && options.cooldown >= 0 && options.threshold >= 0,
          "reduce_on_plateau: patience is {}, cooldown {} and threshold {}; give 0 or more for each",
          options.patience, options.cooldown, options.threshold);
}

struct PlateauState {
  bool has_best = false;
  double best = 0;
  std::int64_t bad_reports = 0;
  std::int64_t cooldown_left = 0;
  std::int64_t reductions = 0;

  void fields(auto&& field) {
    field("has_best", has_best);
    field("best", best);
    field("bad_reports", bad_reports);
    field("cooldown_left", cooldown_left);
    field("reductions", reductions);
  }
  bool operator==(const PlateauState&) const = default;

  /// True if the rate is reduced.
  bool observe(const PlateauOptions& options, double metric) {
    const auto margin =
        options.threshold * (options.threshold_kind == Threshold::relative ? std::abs(best) : 1);
    const bool beats_best = options.better == Better::lower ? metric < best - margin : metric > best + margin;
    if (std::isfinite(metric) && (!has_best || beats_best)) {
      has_best = true;
      best = metric;
      bad_reports = 0;
    } else if (cooldown_left == 0) {
      ++bad_reports;
    }
    if (cooldown_left > 0) --cooldown_left;
    if (bad_reports <= options.patience) return false;
    ++reductions;
    bad_reports = 0;
    cooldown_left = options.cooldown;
    return true;
  }

  double reduced(const PlateauOptions& options, double peak) const {
    return std::max(peak * std::pow(options.factor, static_cast<double>(reductions)),
                    std::min(peak, options.min_lr));
  }
};

}  // namespace lockstep::detail
