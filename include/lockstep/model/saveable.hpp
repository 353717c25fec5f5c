#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/state.hpp>

#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <complex>
#include <concepts>
#include <cstddef>
#include <istream>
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
/// A vector, deque or list.
template <class T>
concept SavedList = requires(T list) {
  typename T::allocator_type;
  list.begin();
  list.pop_back();
};
/// A std::array or a built-in one.
template <class T>
concept SavedArray = std::is_bounded_array_v<T> || (SavedTuple<T> && requires(T array) { array.data(); });
template <class T>
concept SavedMap = instance_of<T, std::map> && std::same_as<typename T::key_type, std::string>;
/// A set or a map in the order of its keys. An unordered one is left out, since no restore gives back its
/// order.
template <class T>
concept SavedSorted = requires { typename T::key_compare; };
/// A queue, stack or priority queue.
template <class T>
concept SavedAdaptor = requires(T adaptor) {
  typename T::container_type;
  adaptor.pop();
};
/// One of the standard's random engines or distributions, whose text is their whole state.
template <class T>
concept SavedAsText = std::equality_comparable<T> && requires(T value, std::iostream& stream) {
  typename T::result_type;
  stream << value;
  stream >> value;
};

/// One of LibTorch's schedulers, whose counter is its state.
template <class T>
concept SavedScheduler = std::derived_from<T, torch::optim::LRScheduler>;

/// An element of a sorted container, with a key that can be assigned.
template <class T>
struct SortedElement {
  using type = typename T::key_type;
};
template <class T>
  requires requires { typename T::mapped_type; }
struct SortedElement<T> {
  using type = std::pair<typename T::key_type, typename T::mapped_type>;
};

template <class T>
consteval bool is_saveable() {
  if constexpr (SavedScalar<T> || std::same_as<T, at::Tensor> || std::same_as<T, at::Generator> ||
                SavedModule<T> || SavedModulePointer<T> || (HasFields<T> && !Stateful<T>)) {
    return true;
  } else if constexpr (Stateful<T>) {
    return is_saveable<std::remove_cvref_t<decltype(std::declval<const T&>().state())>>();
  } else if constexpr (std::is_bounded_array_v<T>) {
    return is_saveable<std::remove_extent_t<T>>();
  } else if constexpr (SavedList<T> || SavedArray<T> || SavedAdaptor<T> || instance_of<T, std::optional> ||
                       instance_of<T, std::complex>) {
    return is_saveable<typename T::value_type>();
  } else if constexpr (SavedMap<T>) {
    return is_saveable<typename T::mapped_type>();
  } else if constexpr (SavedSorted<T>) {
    using Element = typename SortedElement<T>::type;
    return std::default_initializable<Element> && is_saveable<Element>();
  } else if constexpr (SavedTuple<T>) {
    return []<std::size_t... I>(std::index_sequence<I...>) {
      return (is_saveable<std::tuple_element_t<I, T>>() && ...);
    }(std::make_index_sequence<std::tuple_size_v<T>>());
  } else {
    return SavedAsText<T> || SavedScheduler<T>;
  }
}

class ResumeChanges;

/// A scheduler, which has the last word on its optimizers' rates, so it is restored after them.
template <class T>
concept ComparesOnRestore =
    requires(T& object, ResumeChanges& changes) { restore_comparing(object, object.state(), changes); };

}  // namespace detail

/// What a checkpoint can hold: a module, a tensor, a number, an enum, a string, a generator, a random engine
/// or distribution, a LibTorch scheduler, a Stateful object, a struct that HasFields, or an ordered standard
/// container of those.
template <class T>
concept Saveable = !std::is_const_v<T> && detail::is_saveable<T>();

namespace detail {

template <class T>
consteval bool explain_not_saveable() {
  constexpr bool is_optimizer = requires(T& optimizer) { optimizer.param_groups(); };
  static_assert(!std::is_const_v<T>, "a const object cannot be restored; remove the const");
  static_assert(!is_optimizer,
                "an optimizer is saved with its model; give both to attach, or to Checkpointer::add");
  static_assert(std::is_const_v<T> || is_optimizer,
                "this type cannot be saved; give it fields(auto&& field) or state() and restore(state), and "
                "use std::map or std::set in place of an unordered container");
  return false;
}

/// Saveable, but any other type is an error that gives the remedy.
template <class T>
concept RequiredSaveable = Saveable<T> || explain_not_saveable<T>();

}  // namespace detail

}  // namespace lockstep
