#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/model_ref.hpp>

#include <ATen/ops/where.h>
#include <c10/core/GradMode.h>

#include <set>
#include <utility>
#include <vector>

namespace lockstep {

/// Moves the parameters and buffers of `average` by `share` of the way to those of `model`, which has the
/// same names and shapes. A share of 1 copies. Buffers that hold no real numbers are copied. Not collective.
void average_weights(const ModelRef& average, const ModelRef& model, double share);

inline void average_weights(const ModelRef& average, const ModelRef& model, double share) {
  detail::require(share >= 0 && share <= 1, "average_weights: share is {}; give 0 to 1", share);
  const auto sources = detail::state_dict(*model);
  std::vector<std::pair<at::Tensor, at::Tensor>> pairs;
  std::set<const void*> seen;
  const auto targets = detail::state_dict(*average);
  detail::require(
      targets.size() == sources.size(),
      "average_weights: the average has {} parameters and buffers, and the model {}; build both alike",
      targets.size(), sources.size());
  for (const auto& [name, target] : targets) {
    if (!target.defined() || !seen.insert(target.unsafeGetTensorImpl()).second) continue;
    const auto source = sources.find(name);
    detail::require(source != sources.end() && source->second.sizes() == target.sizes(),
                    "average_weights: the model has no {} of the average's shape; build both alike", name);
    detail::require(!target.is_floating_point() || target.element_size() > 2 || share == 1,
                    "average_weights: {} is {} in the average, where small moves are rounded away; keep the "
                    "average in fp32",
                    name, c10::toString(target.scalar_type()));
    pairs.emplace_back(target, source->second);
  }

  const c10::NoGradGuard no_grad;
  for (const auto& [target, source] : pairs) {
    const auto value = source.to(target.options());
    const bool blends = share < 1 && (target.is_floating_point() || target.is_complex());
    // Between two equal infinities, as in a mask, lerp gives NaN.
    detail::copy_into(target, blends ? at::where(target == value, value, target.lerp(value, share)) : value);
  }
}

}  // namespace lockstep
