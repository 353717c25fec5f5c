#pragma once

#include <fmt/format.h>

#include <concepts>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

namespace lockstep::detail {

template <class T>
concept PlainValue = std::is_trivially_copyable_v<T> && std::default_initializable<T> &&
                     !std::is_pointer_v<T> && !std::is_array_v<T> && !std::same_as<T, std::string_view>;

template <class T>
concept PlainSequence = std::same_as<T, std::string> ||
                        (std::same_as<T, std::vector<typename T::value_type>> &&
                         PlainValue<typename T::value_type> && !std::same_as<typename T::value_type, bool>);

/// What can travel between ranks as its bytes.
template <class T>
concept SmallValue = PlainValue<T> || PlainSequence<T>;

template <SmallValue T>
std::string_view value_bytes(const T& value) {
  if constexpr (PlainSequence<T>) {
    return {reinterpret_cast<const char*>(value.data()), value.size() * sizeof(typename T::value_type)};
  } else {
    return {reinterpret_cast<const char*>(&value), sizeof(T)};
  }
}

template <SmallValue T>
T value_from_bytes(std::string_view bytes) {
  T value{};
  if constexpr (PlainSequence<T>) {
    value.resize(bytes.size() / sizeof(typename T::value_type));
    bytes.copy(reinterpret_cast<char*>(value.data()), bytes.size());
  } else {
    bytes.copy(reinterpret_cast<char*>(&value), sizeof(T));
  }
  return value;
}

template <SmallValue T>
std::string describe_value_type() {
  if constexpr (std::same_as<T, std::string>) {
    return "string";
  } else if constexpr (PlainSequence<T>) {
    return "vector of " + describe_value_type<typename T::value_type>();
  } else {
    return fmt::format("{}-byte {}", sizeof(T),
                       std::floating_point<T> ? "float" : (std::integral<T> ? "integer" : "value"));
  }
}

}  // namespace lockstep::detail
