#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>

#include <cstdint>
#include <limits>
#include <optional>
#include <string_view>

namespace lockstep::detail {

/// Rounds a quotient up, for a dividend of 0 or more and a positive divisor. Cannot overflow.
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

inline constexpr std::int64_t max_count = std::numeric_limits<std::int64_t>::max();

/// base + count * size, for a count of samples or steps.
inline std::int64_t add_product(std::int64_t base, std::int64_t count, std::int64_t size) {
  std::int64_t result = 0;
  const bool overflow =
      __builtin_mul_overflow(count, size, &result) || __builtin_add_overflow(base, result, &result);
  require(!overflow, "lockstep: the count {} + {} x {} does not fit in 64 bits; shorten the run", base, count,
          size);
  return result;
}

struct ParsedCount {
  std::int64_t value = 0;  ///< Rounded down.
  bool whole = true;
};

/// Reads "64", "1.5M" or "2e9" in decimal arithmetic, so that "1.001K" is 1001.
inline std::optional<ParsedCount> parse_count(std::string_view text) {
  if (text.empty()) return std::nullopt;
  std::int64_t exponent = 0;
  if (const auto suffix = std::string_view("KkMmBbTt").find(text.back()); suffix != std::string_view::npos) {
    exponent = 3 * static_cast<std::int64_t>(suffix / 2 + 1);
    text.remove_suffix(1);
  }
  if (const auto mark = text.find_first_of("eE"); mark != std::string_view::npos) {
    auto digits = text.substr(mark + 1);
    if (digits.starts_with('+')) digits.remove_prefix(1);
    const auto power = parse_integer<std::int16_t>(digits);
    if (!power) return std::nullopt;
    exponent += *power;
    text = text.substr(0, mark);
  }
  const auto point = text.find('.');
  if (text.empty() || text == "." || point != text.rfind('.')) return std::nullopt;

  auto whole_digits = exponent + static_cast<std::int64_t>(text.substr(0, point).size());
  ParsedCount count;
  const auto append = [&](int digit) {
    return !__builtin_mul_overflow(count.value, 10, &count.value) &&
           !__builtin_add_overflow(count.value, digit, &count.value);
  };
  for (const char letter : text) {
    if (letter == '.') continue;
    if (letter < '0' || letter > '9') return std::nullopt;
    if (whole_digits-- <= 0) {
      count.whole = count.whole && letter == '0';
    } else if (!append(letter - '0')) {
      return std::nullopt;
    }
  }
  for (; whole_digits > 0; --whole_digits) {
    if (!append(0)) return std::nullopt;
  }
  return count;
}

inline constexpr std::int64_t max_dataset_size = std::int64_t{1} << 62;

inline constexpr std::uint64_t golden_gamma = 0x9e3779b97f4a7c15;

/// The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit.
constexpr std::uint64_t mix(std::uint64_t word) {
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

/// Folds one word into a key. Not symmetric, so the order of the words counts.
constexpr std::uint64_t absorb(std::uint64_t key, std::uint64_t word) {
  return mix(mix(key + golden_gamma) ^ word);
}

}  // namespace lockstep::detail
