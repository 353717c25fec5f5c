#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/train/update.hpp>

#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Warns of updates that do less than the program expects. Only the main rank has one.
class UpdateWarnings {
 public:
  /// With `in_run`, backward is a call of the step.
  UpdateWarnings(std::string name, bool loss_scaling, bool in_run)
      : name_(std::move(name)), loss_scaling_(loss_scaling), in_run_(in_run) {}

  void check_skip(std::int64_t step, const UpdateResult& result, const std::string& origin) {
    if (result.skip == Skip::no_weight && !std::exchange(warned_of_no_weight_, true)) {
      warn(
          "{}: step {} is skipped, as any like it will be, since no backward had any weight; if that is a "
          "mistake, call {}backward_mean or backward_sum with the count of samples or tokens",
          name_, step, in_run_ ? "step." : "");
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

  /// `used` are the parameters that have a gradient, as indices.
  void check_gradients(std::int64_t step, const std::vector<NamedTensor>& parameters,
                       const std::vector<std::size_t>& used,
                       const std::vector<torch::optim::Optimizer*>& optimizers, bool master_weights) {
    for (const auto index : used) {
      const auto& [name, tensor] = parameters[index];
      if (tensor.element_size() > 2 || master_weights || std::exchange(warned_of_rounding_, true)) continue;
      warn(
          "{}: {} is {}, so an update below 1/{} of a weight is rounded away; set master_weights, or keep "
          "the parameters in fp32 "
          "and get 16-bit arithmetic from precision or Autocast",
          name_, name, c10::toString(tensor.scalar_type()), tensor.scalar_type() == at::kHalf ? 4096 : 512);
    }
    const auto is_stepped = [&](std::size_t index) {
      const auto is_this = [&](const at::Tensor& other) { return other.is_same(parameters[index].tensor); };
      return std::ranges::any_of(optimizers, [&](const auto* optimizer) {
        return std::ranges::any_of(optimizer->param_groups(), [&](const auto& group) {
          return std::ranges::any_of(group.params(), is_this);
        });
      });
    };
    if (optimizers.empty() || warned_of_idle_ || std::ranges::any_of(used, is_stepped)) return;
    warned_of_idle_ = true;
    warn(
        "{}: in step {} no parameter of its optimizers has a gradient, so nothing is learned; give them the "
        "parameters that the loss depends on, and thaw those",
        name_, step);
  }

  /// `before` and `after` are the scheduler's counts around an update.
  void check_scheduler(std::int64_t before, std::int64_t after) {
    if (std::exchange(scheduler_updates_, after).value_or(before) == before ||
        std::exchange(warned_of_scheduler_, true))
      return;
    warn(
        "{}: its scheduler was moved to update {} from outside, but the run steps it; remove the call of "
        "step() or restore()",
        name_, before);
  }

 private:
  std::string name_;
  bool loss_scaling_;
  bool in_run_;
  std::optional<std::int64_t> scheduler_updates_;
  bool warned_of_no_weight_ = false;
  bool warned_of_rounding_ = false;
  bool warned_of_idle_ = false;
  bool warned_of_scheduler_ = false;
};

}  // namespace lockstep::detail
