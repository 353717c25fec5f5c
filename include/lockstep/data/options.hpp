#pragma once

#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/lengths.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/sampling.hpp>

#include <cstdint>
#include <optional>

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
  Sampling sampling{};                     ///< For a dataset that is read globally.
  SampleLengths lengths{};  ///< For a dataset that is read globally: each step is sorted by them.
};

/// The options of `Run` that decide the batches, with the same meanings.
struct BatchOptions {
  std::uint64_t seed = 0;
  BatchSchedule batch{};  ///< Samples in a step, over all ranks. Left out: one micro-batch.
  std::optional<std::int64_t> micro_batch{};  ///< Left out: the largest batch, shared evenly among the ranks.
  EpochEnd epoch_end = EpochEnd::short_step;
  std::optional<std::int64_t> max_steps_per_epoch{};
  LoaderOptions loader{};
  std::optional<int> max_ranks{};
};

/// The unsigned little-endian integers of a file that has no header. A value is the bytes of one token.
enum class RawTokens { uint8 = 1, uint16 = 2, uint32 = 4, uint64 = 8 };

}  // namespace lockstep
