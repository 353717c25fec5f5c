#pragma once

#include <lockstep/plan/order.hpp>
#include <lockstep/plan/sampling.hpp>

#include <cstdint>

namespace lockstep {

/// Which rank reads what.
enum class Reading {
  global,    ///< One order over all the samples, whatever the layout. Every rank is given the same source.
  per_rank,  ///< Each file is read by one rank, or each rank has a stream of its own. Depends on the layout.
};

/// When an epoch ends if ranks that read on their own hold different numbers of samples.
enum class Imbalance {
  drain,       ///< When all have run out. Until then, a rank that has run out joins steps with no samples.
  stop_early,  ///< With the step in which the first runs out. What the others still hold is reported.
};

struct LoaderOptions {
  int workers = 0;   ///< Threads on each rank that load ahead of the loop. With 0, the loop's thread loads.
  int prefetch = 2;  ///< Micro-batches that each worker may hold ready.
  bool shuffle = true;
  /// Items of a stream that are held and drawn at random; 0 keeps its order.
  std::int64_t shuffle_buffer = 0;
  Reading reading = Reading::global;
  Imbalance imbalance = Imbalance::drain;  ///< For Reading::per_rank.
  Order order = Order::keyed;              ///< For a dataset that is read globally.
  Sampling sampling{};                     ///< Likewise.
};

}  // namespace lockstep
