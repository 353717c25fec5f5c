#pragma once

namespace lockstep {

/// How an epoch is shuffled.
enum class Order {
  keyed,    ///< Computed from the position, with no table. A dataset of many files is shuffled in blocks.
  pytorch,  ///< Python's `DistributedSampler`, index for index. Holds 4 bytes a sample on every rank.
};

}  // namespace lockstep
