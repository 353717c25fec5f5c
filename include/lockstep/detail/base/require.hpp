#pragma once

#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <concepts>
#include <cstdio>

namespace lockstep::detail {

/// fmt 9 has only the conversion, which later versions deprecate.
template <class Format>
constexpr fmt::string_view pattern_of(const Format& format) {
  if constexpr (requires { format.get(); }) {
    return format.get();
  } else {
    return format;
  }
}

template <std::derived_from<Error> Kind>
[[noreturn, gnu::cold, gnu::noinline]] void throw_formatted(fmt::string_view format, fmt::format_args args) {
  throw Kind(fmt::vformat(format, args));
}

template <std::derived_from<Error> Kind = OptionError, class... Args>
[[noreturn]] void fail(fmt::format_string<const Args&...> format, const Args&... args) {
  throw_formatted<Kind>(pattern_of(format), fmt::make_format_args(args...));
}

/// The arguments are evaluated even when the condition holds, so keep costly ones behind `if` and `fail`.
template <std::derived_from<Error> Kind = OptionError, class... Args>
void require(bool condition, fmt::format_string<const Args&...> format, const Args&... args) {
  if (!condition) throw_formatted<Kind>(pattern_of(format), fmt::make_format_args(args...));
}

/// One write, so that the lines of several ranks do not interleave.
template <class... Args>
void warn(fmt::format_string<const Args&...> format, const Args&... args) {
  const auto line =
      "lockstep: warning: " + fmt::vformat(pattern_of(format), fmt::make_format_args(args...)) + "\n";
  std::fputs(line.c_str(), stderr);
}

/// For what the user should know, though nothing is wrong.
template <class... Args>
void note(fmt::format_string<const Args&...> format, const Args&... args) {
  const auto line = "lockstep: " + fmt::vformat(pattern_of(format), fmt::make_format_args(args...)) + "\n";
  std::fputs(line.c_str(), stderr);
}

}  // namespace lockstep::detail
