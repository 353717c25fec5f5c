#pragma once

#include <cstdint>

namespace lockstep::detail {

/// Where a line begins.
struct TextPosition {
  std::int64_t byte = 0;
  std::int64_t line = 1;
};

}  // namespace lockstep::detail
