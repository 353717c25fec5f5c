#pragma once

#include <lockstep/core/detail/traits.hpp>

namespace lockstep {

/// An object that can be saved and resumed: `auto saved = object.state(); fresh.restore(saved);`.
template <class T>
concept Stateful = requires(T object, const T view) { object.restore(view.state()); };

/// A plain struct that lists its members, so that it can be stored in any format:
/// `void fields(auto&& field) { field("epoch", epoch); field("position", position); }`.
template <class T>
concept HasFields = requires(T value) { value.fields(detail::IgnoreFields{}); };

}  // namespace lockstep
