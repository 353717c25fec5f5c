#pragma once

#include <fmt/format.h>

#include <concepts>
#include <cstdio>
#include <stdexcept>
#include <string>
#include <utility>

namespace lockstep {

/// Base of everything that lockstep throws. A message says who objects, to which value, and the fix.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An option, an argument or a restored state has a value that cannot work.
class OptionError : public Error {
 public:
  using Error::Error;
};

/// Calls came in an order that cannot work, such as a step with no update.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A file cannot be read or written, or does not hold what it should.
class FileError : public Error {
 public:
  using Error::Error;
};

/// The ranks cannot meet, lost each other, or disagree.
class GroupError : public Error {
 public:
  using Error::Error;
};

/// Training cannot go on because its numbers are no longer finite.
class NumericError : public Error {
 public:
  using Error::Error;
};

namespace detail {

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

}  // namespace detail
}  // namespace lockstep
