#pragma once

#include <cstdint>

namespace lockstep {

/// Steps by their numbers, which count from 1. Both ends are included.
struct StepRange {
  std::int64_t first = 0;
  std::int64_t last = 0;

  bool contains(std::int64_t step) const { return first <= step && step <= last; }
};

}  // namespace lockstep
