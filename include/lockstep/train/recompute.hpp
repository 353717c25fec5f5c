#pragma once

#include <lockstep/detail/loading/tensor_visitor.hpp>
#include <lockstep/detail/step/recomputation.hpp>
#include <lockstep/train/model_ref.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>

#include <concepts>
#include <functional>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep {

/// Returns `function(inputs...)`, but keeps only the inputs for backward, which calls it again. The gradients
/// have the bits of a plain call. `block` is the module whose buffers it uses. The function is kept, so
/// whatever it refers to must outlive the backward.
template <class Function, class... Inputs>
  requires std::invocable<Function&, Inputs&...>
auto recompute(const ModelRef& block, Function function, Inputs... inputs) {
  if (!at::GradMode::is_enabled()) return std::invoke(function, inputs...);
  std::vector<at::Tensor> tensors;
  (detail::for_each_tensor(inputs, [&](const at::Tensor& tensor) { tensors.push_back(tensor); }), ...);
  std::optional<decltype(std::invoke(function, inputs...))> result;
  detail::run_without_saving(
      block, std::move(tensors), [function, inputs...]() mutable { std::invoke(function, inputs...); },
      [&] { result.emplace(std::invoke(function, inputs...)); });
  return *std::move(result);
}

}  // namespace lockstep
