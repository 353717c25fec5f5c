#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/train/loss_scaler.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_amp_foreach_non_finite_check_and_unscale.h>
#include <ATen/ops/full.h>
#include <c10/core/Device.h>
#include <c10/core/GradMode.h>

#include <unordered_map>
#include <unordered_set>
#include <vector>

namespace lockstep {

/// Divides the gradients by the scale, and returns whether any overflowed on any rank. If so, skip the
/// update; either way, pass the answer to `scaler.update`. Call it once a step, before clipping.
/// Collective: every rank must call this. Makes the host wait for the device once.
[[nodiscard]] bool unscale_gradients(const Optimizers& optimizers, const LossScaler& scaler,
                                     const Group& group);

namespace detail {

/// The dense values of every gradient, once each, by device. They can be changed in place.
inline std::unordered_map<c10::Device, std::vector<at::Tensor>> gradient_values(
    const Optimizers& optimizers) {
  std::unordered_map<c10::Device, std::vector<at::Tensor>> by_device;
  std::unordered_set<const void*> seen;
  for (auto* optimizer : optimizers) {
    for (auto& group : optimizer->param_groups()) {
      for (auto& parameter : group.params()) {
        auto& gradient = parameter.mutable_grad();
        if (!gradient.defined() || !seen.insert(parameter.unsafeGetTensorImpl()).second) continue;
        require(gradient.scalar_type() != at::kHalf,
                "unscale_gradients: a parameter is fp16, so its gradient would underflow again; keep "
                "parameters in fp32 and let Autocast cast them");
        // Entries that are finite one by one may still overflow in their sum.
        if (gradient.is_sparse()) gradient = gradient.coalesce();
        by_device[gradient.device()].push_back(gradient.is_sparse() ? gradient._values() : gradient);
      }
    }
  }
  return by_device;
}

}  // namespace detail

inline bool unscale_gradients(const Optimizers& optimizers, const LossScaler& scaler, const Group& group) {
  const c10::NoGradGuard no_grad;
  bool overflowed = false;
  for (const auto& [device, gradients] : detail::gradient_values(optimizers)) {
    const auto options = at::TensorOptions(at::kFloat).device(device);
    auto found = at::full({}, 0, options);
    // CUDA's kernel has no bf16.
    std::vector<at::Tensor> operands, narrow, widened;
    for (const auto& gradient : gradients) {
      if (gradient.scalar_type() != at::kBFloat16 || device.is_cpu()) {
        operands.push_back(gradient);
        continue;
      }
      narrow.push_back(gradient);
      widened.push_back(operands.emplace_back(gradient.to(at::kFloat)));
    }
    at::_amp_foreach_non_finite_check_and_unscale_(operands, found,
                                                   at::full({}, 1 / scaler.scale(), options));
    detail::copy_all(narrow, widened);
    overflowed |= found.item<float>() != 0;
  }
  return group.all_reduce(static_cast<int>(overflowed), Reduce::max) != 0;
}

}  // namespace lockstep
