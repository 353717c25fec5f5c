#pragma once

#include <cstdint>
#include <iterator>
#include <optional>

namespace lockstep::detail {

template <class S>
concept NextSource = requires(S& source) {
  static_cast<bool>(source.next());
  *source.next();
};

template <class S>
concept RangeSource = requires(S& source) {
  { std::ranges::begin(source) } -> std::input_iterator;
  std::ranges::end(source);
};

template <class S>
std::optional<std::int64_t> source_size(S& source) {
  if constexpr (requires { source.size().has_value(); }) {
    if (const auto size = source.size()) return static_cast<std::int64_t>(*size);
  } else if constexpr (requires { std::ranges::size(source); }) {
    return static_cast<std::int64_t>(std::ranges::size(source));
  }
  return std::nullopt;
}

template <class S>
bool source_is_sharded(const S& source) {
  if constexpr (requires { source.sharded(); }) return source.sharded();
  return false;
}

}  // namespace lockstep::detail
