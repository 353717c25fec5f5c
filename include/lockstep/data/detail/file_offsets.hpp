#pragma once

#include <bit>
#include <cstdint>

namespace lockstep::detail {

/// Where a line begins.
struct TextPosition {
  std::int64_t byte = 0;
  std::int64_t line = 1;
};

/// Where the tokens of a file lie, and how each is stored.
struct TokenFormat {
  std::int64_t offset = 0;
  std::int64_t count = 0;
  std::int64_t width = 2;
  bool is_signed = false;
  std::endian order = std::endian::little;
};

}  // namespace lockstep::detail
