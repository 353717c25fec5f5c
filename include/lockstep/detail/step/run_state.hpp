#pragma once

#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <string>

namespace lockstep::detail {

/// How far a run has come: a few numbers, and nothing per rank.
struct RunState {
  int version = 1;
  Progress progress{};
  std::int64_t tokens = 0;
  /// The length in force when the user finished the run early, else empty. Another length reopens it.
  std::string finished_at_length{};

  void fields(auto&& field) {
    field("version", version);
    field("progress", progress);
    field("tokens", tokens);
    field("finished_at_length", finished_at_length);
  }
};

}  // namespace lockstep::detail
