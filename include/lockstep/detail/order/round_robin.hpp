#pragma once

// For ranks that each read their own data. A step of B samples has B slots, assigned to the ranks
// round-robin. A rank that has run out leaves its slots empty. The position counts slots, empty ones too, so
// every rank can work out from it how far it has read.

#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/data/batch_options.hpp>
#include <lockstep/data/loader_options.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/order/step_reader.hpp>
#include <lockstep/detail/order/step_share.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <string>

namespace lockstep::detail {

/// How many of the first `position` slots go to one of `ranks`.
constexpr std::int64_t slots_of_rank(std::int64_t position, std::int64_t rank, std::int64_t ranks) {
  return (position + ranks - 1 - rank) / ranks;
}

/// A step of `slots` in which this rank has `own` samples. All ranks are given as many micro-batches.
inline StepShare cut_round_robin_step(const PlannedStep& plan, std::int64_t slots, std::int64_t own,
                                      std::int64_t micro_batch, const Layout& layout) {
  const auto count = divide_up(divide_up(slots, layout.replicas()), micro_batch) * layout.replicas();
  return {.plan = plan,
          .micro_batches = count,
          .own = share_of(count, layout.replica(), layout.replicas()),
          .local_micro_batches = divide_up(own, micro_batch),
          .local_samples = own};
}

inline SampleKeys per_rank_keys(std::uint64_t seed, const Progress& before, const Layout& layout) {
  return {derive_seed(seed, Purpose::sample, before.epoch, layout.replica()),
          slots_of_rank(before.position, layout.replica(), layout.replicas())};
}

inline NamedTexts per_rank_identity(const BatchOptions& options, const Layout& layout) {
  require_keyed_order(options, "read by each rank on its own");
  require(options.max_ranks.value_or(0) % layout.replicas() == 0,
          "Loader: max_ranks is {}, but {} ranks each read their own data; give a multiple of that",
          options.max_ranks.value_or(0), layout.replicas());
  for (const auto& stage : options.batch.stages()) {
    require(stage.size >= layout.replicas(),
            "Loader: a batch of {} cannot take a sample from each of {} ranks that read on their own; give a "
            "larger batch",
            stage.size, layout.replicas());
  }
  require(options.epoch_end == EpochEnd::short_step,
          "Loader: when ranks read on their own, `imbalance` decides how an epoch ends; leave epoch_end as "
          "it is");
  return {{"ranks", std::to_string(layout.replicas())},
          {"imbalance", options.loader.imbalance == Imbalance::drain ? "drain" : "stop_early"}};
}

}  // namespace lockstep::detail
