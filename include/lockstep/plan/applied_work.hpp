#pragma once

#include <cstdint>

namespace lockstep {

/// What the optimizer has applied, across all ranks. A skipped step is not in it.
struct AppliedWork {
  std::int64_t updates = 0;
  std::int64_t samples = 0;
  std::int64_t tokens = 0;

  void fields(auto&& field) {
    field("updates", updates);
    field("samples", samples);
    field("tokens", tokens);
  }
  bool operator==(const AppliedWork&) const = default;
};

}  // namespace lockstep
