// Opt-in: needs CLI11, but no LibTorch.
#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>

#include <CLI/CLI.hpp>

#include <charconv>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>

namespace lockstep {
namespace detail {

/// The plain decimal digits of a count such as "064", "1K" or "2e9", with its sign. Nothing for other text.
inline std::optional<std::string> decimal_digits(std::string_view text) {
  // The largest seeds are beyond any count.
  if (const auto exact = parse_integer<std::uint64_t>(text)) return std::to_string(*exact);
  const auto count = parse_count(text.substr(text.starts_with('-') || text.starts_with('+') ? 1 : 0));
  if (!count || !count->whole) return std::nullopt;
  return std::to_string(text.starts_with('-') ? -count->value : count->value);
}

template <std::integral T>
T integer_from(std::string_view text, T least) {
  const auto value = parse_integer<T>(decimal_digits(text).value_or(""));
  require(value && *value >= least, "give a whole number from {} to {}", least,
          std::numeric_limits<T>::max());
  return *value;
}

[[noreturn]] inline void fail_on_count(std::string_view text) {
  fail("\"{}\" is not a count; give a whole number, such as 64, 1K or 2e9", text);
}

/// Replaces an option's text with what `rewrite` makes of it, or refuses it with the OptionError's words.
inline CLI::Validator rewriting(std::string (*rewrite)(const std::string&)) {
  const auto attempt = [rewrite](std::string& text) -> std::string {
    try {
      text = rewrite(text);
      return {};
    } catch (const OptionError& error) {
      return error.what();
    }
  };
  return {attempt, ""};
}

}  // namespace detail

/// Reads a count as every flag does, in decimal: "064", "1K", "1.5M" or "2e9".
inline std::int64_t count_from(std::string_view text) {
  const auto count = detail::parse_count(text);
  if (!count || !count->whole) detail::fail_on_count(text);
  return count->value;
}

/// Makes the numeric options that are already in `app` read decimal, and whole numbers as `count_from` does.
/// By itself, CLI11 reads "064" as octal and "1,5" as 15.
inline void read_numbers_in_decimal(CLI::App& app) {
  const auto whole = [](const std::string& text) {
    const auto digits = detail::decimal_digits(text);
    if (!digits) detail::fail_on_count(text);
    return *digits;
  };
  const auto real = [](const std::string& text) {
    double value = 0;
    const auto* last = text.data() + text.size();
    const auto [end, error] = std::from_chars(text.data() + (text.starts_with('+') ? 1 : 0), last, value);
    detail::require(error == std::errc() && end == last && !std::isnan(value),
                    "\"{}\" is not a number; write one as 1.5 or 3e-4", text);
    return text;
  };
  for (auto* option : app.get_options()) {
    const auto type = option->get_type_name();
    if (type.starts_with("INT") || type.starts_with("UINT")) option->transform(detail::rewriting(whole));
    if (type.starts_with("FLOAT")) option->transform(detail::rewriting(real));
  }
}

}  // namespace lockstep
