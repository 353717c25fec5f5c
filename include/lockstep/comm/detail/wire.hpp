// How values travel between ranks.
#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/state.hpp>

#include <fmt/format.h>

#include <concepts>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep::detail {

template <class T>
concept PlainValue = std::is_trivially_copyable_v<T> && std::default_initializable<T> &&
                     !std::is_pointer_v<T> && !std::is_array_v<T> && !std::same_as<T, std::string_view>;

template <class T>
concept PlainSequence = std::same_as<T, std::string> ||
                        (std::same_as<T, std::vector<typename T::value_type>> &&
                         PlainValue<typename T::value_type> && !std::same_as<typename T::value_type, bool>);

/// A type that can travel between ranks as its own bytes.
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

/// Appends a number, a struct that HasFields, a pair, or a string or vector of those.
template <class T>
void encode_to(std::string& bytes, const T& value) {
  if constexpr (HasFields<T>) {
    const_cast<T&>(value).fields([&](std::string_view, const auto& field) { encode_to(bytes, field); });
  } else if constexpr (instance_of<T, std::pair>) {
    encode_to(bytes, value.first);
    encode_to(bytes, value.second);
  } else if constexpr (PlainValue<T>) {
    bytes += value_bytes(value);
  } else {
    encode_to(bytes, value.size());
    if constexpr (PlainSequence<T>) {
      bytes += value_bytes(value);
    } else {
      for (const auto& element : value) encode_to(bytes, element);
    }
  }
}

/// The inverse of `encode_to`. Removes what it reads from `bytes`.
template <class T>
void decode_from(std::string_view& bytes, T& value) {
  const auto take = [&](std::size_t count) {
    require<GroupError>(count <= bytes.size(),
                        "Group: a message is cut short; start all ranks with the same program");
    return std::exchange(bytes, bytes.substr(count)).substr(0, count);
  };
  if constexpr (HasFields<T>) {
    value.fields([&](std::string_view, auto& field) { decode_from(bytes, field); });
  } else if constexpr (instance_of<T, std::pair>) {
    decode_from(bytes, value.first);
    decode_from(bytes, value.second);
  } else if constexpr (PlainValue<T>) {
    value = value_from_bytes<T>(take(sizeof(T)));
  } else {
    std::size_t count = 0;
    decode_from(bytes, count);
    if constexpr (PlainSequence<T>) {
      value = value_from_bytes<T>(take(count * sizeof(typename T::value_type)));
    } else {
      for (value.clear(); count > 0; --count) decode_from(bytes, value.emplace_back());
    }
  }
}

template <class T>
std::string encode(const T& value) {
  std::string bytes;
  encode_to(bytes, value);
  return bytes;
}

template <class T>
T decode(std::string_view bytes) {
  T value{};
  decode_from(bytes, value);
  return value;
}

}  // namespace lockstep::detail
