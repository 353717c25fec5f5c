#pragma once

#include <cstdint>

namespace lockstep {

/// What happens when an epoch has fewer samples left than a step takes.
enum class EpochEnd {
  short_step,  ///< The step takes what is left.
  drop,        ///< The samples are left out.
  carry,       ///< The step is filled from the next epoch.
};

/// How far a run is. It holds nothing per rank.
struct Progress {
  std::int64_t steps = 0;
  std::int64_t samples = 0;  ///< Samples consumed so far.
  /// The position of the next sample. For a dataset it is epoch * dataset_size + offset. For a stream that
  /// restarts, and where each rank reads its own data, it counts from the start of the epoch.
  std::int64_t position = 0;
  std::int64_t epoch = 0;
  std::int64_t steps_in_epoch = 0;

  void fields(auto&& field) {
    field("steps", steps);
    field("samples", samples);
    field("position", position);
    field("epoch", epoch);
    field("steps_in_epoch", steps_in_epoch);
  }
  bool operator==(const Progress&) const = default;
};

/// A step, which takes the positions [before.position, before.position + size).
struct PlannedStep {
  Progress before{};
  std::int64_t size = 0;
  Progress after{};

  bool ends_epoch() const { return after.epoch > before.epoch; }
  bool operator==(const PlannedStep&) const = default;
};

}  // namespace lockstep
