#pragma once

#include <lockstep/core/error.hpp>

#include <string_view>

namespace lockstep {

/// An object that can be saved and resumed: `auto saved = object.state(); fresh.restore(saved);`.
template <class T>
concept Stateful = requires(T object, const T view) { object.restore(view.state()); };

namespace detail {

struct IgnoreFields {
  void operator()(std::string_view, auto&) const {}
};

inline void require_state_version(std::string_view who, int found, int newest) {
  require(found >= 1 && found <= newest,
          "{}: the state has version {}, but this release reads 1 to {}; use the release that saved it", who,
          found, newest);
}

}  // namespace detail

/// A plain struct that lists its members, so that it can be stored in any format:
/// `void fields(auto&& field) { field("epoch", epoch); field("position", position); }`.
template <class T>
concept HasFields = requires(T value) { value.fields(detail::IgnoreFields{}); };

}  // namespace lockstep
