#pragma once

#include <cstdint>

namespace lockstep::detail {

/// For a dividend of 0 or more and a positive divisor. Cannot overflow.
constexpr std::int64_t divide_up(std::int64_t dividend, std::int64_t divisor) {
  return dividend / divisor + (dividend % divisor != 0 ? 1 : 0);
}

/// The half-open range [begin, end).
struct Range {
  std::int64_t begin = 0;
  std::int64_t end = 0;

  constexpr std::int64_t size() const { return end - begin; }
  constexpr bool contains(std::int64_t value) const { return begin <= value && value < end; }
  bool operator==(const Range&) const = default;
};

/// The items that one of `parts` takes out of `count`: those from part * count / parts on.
constexpr Range share_of(std::int64_t count, std::int64_t part, std::int64_t parts) {
  const auto start = [&](std::int64_t index) {
    return count / parts * index + count % parts * index / parts;
  };
  return {start(part), start(part + 1)};
}

}  // namespace lockstep::detail
