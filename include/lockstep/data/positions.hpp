#pragma once

#include <cstdint>

namespace lockstep {

/// A micro-batch of a run that has no dataset.
struct Positions {
  std::int64_t first = 0;
  std::int64_t size = 0;

  void fields(auto&& field) {
    field("first", first);
    field("size", size);
  }
};

}  // namespace lockstep
