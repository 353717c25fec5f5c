#pragma once

#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/detail/state/saveable_traits.hpp>

#include <type_traits>

namespace lockstep {

/// What a checkpoint can hold: a module, a tensor, a number, an enum, a string, a Stateful object, a struct
/// that HasFields, or a vector, array, pair, tuple, optional or string-keyed map of those.
template <class T>
concept Saveable = !std::is_const_v<T> && detail::is_saveable<T>();

}  // namespace lockstep
