#pragma once

#include <lockstep/core/state.hpp>
#include <lockstep/detail/base/traits.hpp>

#include <ATen/core/Tensor.h>

#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>

namespace lockstep::detail {

/// torch::data::Example, known by its members because its header is slow to compile.
template <class T>
concept ExampleLike = requires(T example) {
  typename T::DataType;
  typename T::TargetType;
  example.data;
};

template <class T>
concept TupleLike = instance_of<T, std::pair> || instance_of<T, std::tuple>;

/// Calls `visit(at::Tensor&)` on each tensor of an item or a batch.
template <class T, class Visit>
void for_each_tensor(T& value, const Visit& visit) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (HasFields<T>) {
    value.fields([&](std::string_view, auto& field) { for_each_tensor(field, visit); });
  } else if constexpr (TupleLike<T>) {
    std::apply([&](auto&... parts) { (for_each_tensor(parts, visit), ...); }, value);
  } else if constexpr (ExampleLike<T>) {
    for_each_tensor(value.data, visit);
    if constexpr (!std::is_void_v<typename T::TargetType>) for_each_tensor(value.target, visit);
  } else if constexpr (instance_of<T, std::optional>) {
    if (value) for_each_tensor(*value, visit);
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (auto& entry : value) for_each_tensor(entry.second, visit);
  } else if constexpr (requires { *value.begin(); }) {
    if constexpr (!std::is_arithmetic_v<typename T::value_type>) {
      for (auto& element : value) for_each_tensor(element, visit);
    }
  } else {
    static_assert(std::is_scalar_v<T>,
                  "lockstep cannot find the tensors in this batch; list its members in "
                  "void fields(auto&& field) { field(\"image\", image); ... }");
  }
}

}  // namespace lockstep::detail
