#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>

#include <fmt/format.h>

#include <concepts>
#include <cstddef>
#include <cstdio>
#include <string>
#include <string_view>

// A header `x.hpp` declares, and `x_inl.hpp` defines. By default the first includes the second, and the
// definitions are inline. Under LOCKSTEP_COMPILED only the files of src/ include it.
#ifdef LOCKSTEP_COMPILED
#define LOCKSTEP_INLINE
#else
#define LOCKSTEP_INLINE inline
#endif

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

/// Spells out control characters, which names from files could otherwise send to a terminal.
inline std::string printable(std::string_view text) {
  std::string shown;
  for (std::size_t at = 0; at < text.size(); ++at) {
    const auto byte = static_cast<unsigned char>(text[at]);
    const bool is_c1 = byte == 0xC2 && at + 1 < text.size() && (text[at + 1] & 0xE0) == 0x80;
    if (is_c1 || byte == 0x7F || (byte < ' ' && byte != '\n' && byte != '\t')) {
      shown += fmt::format("\\x{:02x}", is_c1 ? static_cast<unsigned char>(text[++at]) : byte);
    } else {
      shown += text[at];
    }
  }
  return shown;
}

template <std::derived_from<Error> Kind>
[[noreturn, gnu::cold, gnu::noinline]] void throw_formatted(fmt::string_view format, fmt::format_args args) {
  throw Kind(printable(fmt::vformat(format, args)));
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

/// For what the user should know, though nothing is wrong. One write, so that the lines of several ranks do
/// not interleave.
template <class... Args>
void note(fmt::format_string<const Args&...> format, const Args&... args) {
  const auto text = fmt::vformat(pattern_of(format), fmt::make_format_args(args...));
  std::fputs(("lockstep: " + printable(text) + "\n").c_str(), stderr);
}

/// For a run that is still right.
template <class... Args>
void warn(fmt::format_string<const Args&...> format, const Args&... args) {
  note("warning: {}", fmt::vformat(pattern_of(format), fmt::make_format_args(args...)));
}

inline void validate(const Layout& layout, std::string_view who) {
  require(layout.world_size >= 1, "{}: world_size is {}; give 1 or more", who, layout.world_size);
  require(layout.rank >= 0 && layout.rank < layout.world_size, "{}: rank is {}; give 0 to {}", who,
          layout.rank, layout.world_size - 1);
  require(layout.ranks_per_replica >= 1 && layout.world_size % layout.ranks_per_replica == 0,
          "{}: ranks_per_replica is {}; give a divisor of world_size, {}", who, layout.ranks_per_replica,
          layout.world_size);
  require(layout.replica_stride == 0 ||
              (layout.replica_stride > 0 && layout.ranks_per_replica % layout.replica_stride == 0),
          "{}: replica_stride is {}; give 0 or a divisor of ranks_per_replica, {}", who,
          layout.replica_stride, layout.ranks_per_replica);
}

inline void require_state_version(std::string_view who, int found, int newest) {
  require(found >= 1 && found <= newest,
          "{}: the state has version {}, but this release reads 1 to {}; use the release that saved it", who,
          found, newest);
}

}  // namespace lockstep::detail
