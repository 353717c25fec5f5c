#pragma once

#include <string_view>
#include <type_traits>

namespace lockstep::detail {

template <class T, template <class...> class Template>
inline constexpr bool instance_of = false;
template <template <class...> class Template, class... Args>
inline constexpr bool instance_of<Template<Args...>, Template> = true;

struct IgnoreFields {
  void operator()(std::string_view, auto&) const {}
};

/// Containers claim to be copyable whatever they hold.
template <class T>
constexpr bool can_copy() {
  if constexpr (requires {
                  typename T::allocator_type;
                  typename T::value_type;
                }) {
    return can_copy<typename T::value_type>();
  } else {
    return std::is_copy_constructible_v<T>;
  }
}

}  // namespace lockstep::detail
