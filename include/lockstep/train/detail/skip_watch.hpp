#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/train/detail/update_settings.hpp>
#include <lockstep/train/update.hpp>

#include <cstdint>
#include <string>
#include <utility>

namespace lockstep::detail {

/// Tells of the updates of a model that are skipped unasked, and ends a loop in which none has any weight.
class SkipWatch {
 public:
  SkipWatch(std::string name, const UpdateSettings& settings, bool is_main)
      : name_(std::move(name)),
        most_weightless_(settings.max_idle_steps),
        loss_scaling_(settings.loss_scaling),
        is_main_(is_main) {}

  /// `origin` says where a loss was not finite.
  void count(std::int64_t step, const UpdateResult& result, const std::string& origin) {
    if (result.skip != Skip::no_weight) weightless_ = 0;
    if (result.skip == Skip::no_weight && ++weightless_ > most_weightless_ && most_weightless_ > 0)
      require_weight();
    if (!is_main_) return;
    if (result.skip == Skip::no_weight && !std::exchange(warned_of_no_weight_, true)) {
      warn("{}: step {} is skipped, as any like it will be, since no backward had any weight", name_, step);
    } else if (result.skip == Skip::non_finite && (!loss_scaling_ || !origin.empty())) {
      warn("{}: step {} is skipped, since its loss is {}{} and its gradient norm {}", name_, step,
           result.loss, origin, result.grad_norm);
    } else if (result.skip == Skip::backward_failed) {
      warn(
          "{}: step {} is skipped, since a backward threw and left partial gradients; if memory ran out, use "
          "smaller micro-batches",
          name_, step);
    }
  }

  /// Throws if the latest update had no weight.
  void require_weight() const {
    require<UsageError>(weightless_ == 0,
                        "{}: no backward had any weight in {} updates in a row, so nothing is learned; give "
                        "backward_mean or backward_sum the count of samples or tokens, and check any mask. "
                        "To idle on purpose, call skip_update()",
                        name_, weightless_);
  }

 private:
  std::string name_;
  std::int64_t most_weightless_;
  bool loss_scaling_;
  bool is_main_;
  std::int64_t weightless_ = 0;  ///< Updates in a row.
  bool warned_of_no_weight_ = false;
};

}  // namespace lockstep::detail
