#pragma once

#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/model_ref.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <concepts>
#include <functional>
#include <iterator>
#include <optional>
#include <tuple>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

using Outputs = std::vector<at::Tensor>;

/// Calls `forward`, and drops what autograd saves in it. Backward gets that from a call of `again`, whose
/// outputs must be the same.
void run_without_saving(const ModelRef& block, std::vector<at::Tensor> inputs, std::function<Outputs()> again,
                        c10::function_ref<Outputs()> forward);

/// None for a struct, which need not list its members.
template <class T>
Outputs tensors_in(T& result) {
  Outputs all;
  if constexpr (std::same_as<T, at::Tensor>) {
    all.push_back(result);
  } else if constexpr (TupleLike<T>) {
    std::apply([&](auto&... parts) { (std::ranges::copy(tensors_in(parts), std::back_inserter(all)), ...); },
               result);
  } else if constexpr (std::same_as<T, Outputs> || HasFields<T>) {
    for_each_tensor(result, [&](const at::Tensor& tensor) { all.push_back(tensor); });
  }
  return all;
}

}  // namespace detail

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
      block, std::move(tensors),
      [function, inputs...]() mutable {
        auto second = std::invoke(function, inputs...);
        return detail::tensors_in(second);
      },
      [&] { return detail::tensors_in(result.emplace(std::invoke(function, inputs...))); });
  return *std::move(result);
}

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/recompute_inl.hpp>
#endif
