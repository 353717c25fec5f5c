#pragma once

#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/state.hpp>

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <concepts>
#include <cstddef>
#include <map>
#include <optional>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

template <class T>
concept SavedModule = std::derived_from<T, torch::nn::Module>;
/// A ModuleHolder or a smart pointer.
template <class T>
concept SavedModulePointer = !instance_of<T, std::optional> && requires(T pointer) {
  { *pointer.get() } -> std::convertible_to<const torch::nn::Module&>;
};
template <class T>
concept SavedScalar = (std::integral<T> && sizeof(T) <= 8) || std::is_enum_v<T> || std::same_as<T, float> ||
                      std::same_as<T, double> || std::same_as<T, std::string>;
template <class T>
concept SavedTuple = requires { std::tuple_size<T>::value; };
template <class T>
concept SavedMap = instance_of<T, std::map> && std::same_as<typename T::key_type, std::string>;

template <class T>
consteval bool is_saveable() {
  if constexpr (SavedScalar<T> || std::same_as<T, at::Tensor> || SavedModule<T> || SavedModulePointer<T> ||
                (HasFields<T> && !Stateful<T>)) {
    return true;
  } else if constexpr (Stateful<T>) {
    return is_saveable<std::remove_cvref_t<decltype(std::declval<const T&>().state())>>();
  } else if constexpr (instance_of<T, std::vector> || instance_of<T, std::optional>) {
    return is_saveable<typename T::value_type>();
  } else if constexpr (SavedMap<T>) {
    return is_saveable<typename T::mapped_type>();
  } else if constexpr (SavedTuple<T>) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (is_saveable<std::tuple_element_t<I, T>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return false;
  }
}

class ResumeChanges;

/// A scheduler, which has the last word on its optimizers' rates, so it is restored after them.
template <class T>
concept ComparesOnRestore =
    requires(T& object, ResumeChanges& changes) { restore_comparing(object, object.state(), changes); };

}  // namespace detail

/// What a checkpoint can hold: a module, a tensor, a number, an enum, a string, a Stateful object, a struct
/// that HasFields, or a vector, array, pair, tuple, optional or string-keyed map of those.
template <class T>
concept Saveable = !std::is_const_v<T> && detail::is_saveable<T>();

}  // namespace lockstep
