#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/data/step_reader.hpp>

#include <algorithm>
#include <cstdint>
#include <string>

// Ranks that read on their own are dealt the places of each step in turn, like cards, and fill them while
// they have samples. The position counts places, filled or not, so it tells every rank how far it has read.
namespace lockstep::detail {

/// How many of the first `position` places go to one of `ranks`.
constexpr std::int64_t dealt(std::int64_t position, std::int64_t rank, std::int64_t ranks) {
  return (position + ranks - 1 - rank) / ranks;
}

/// A step of `places` in which this rank has `own` samples. All ranks are given as many micro-batches.
inline FedStep cut_dealt_step(const PlannedStep& plan, std::int64_t places, std::int64_t own,
                              std::int64_t micro_batch, const Layout& layout) {
  const auto count = divide_up(divide_up(places, layout.replicas()), micro_batch) * layout.replicas();
  return {.plan = plan,
          .micro_batches = count,
          .share = share_of(count, layout.replica(), layout.replicas()),
          .present = divide_up(own, micro_batch)};
}

inline SampleKeys dealt_keys(std::uint64_t seed, const Progress& before, const Layout& layout) {
  return {derive_seed(seed, Purpose::sample, before.epoch, layout.replica()),
          dealt(before.position, layout.replica(), layout.replicas())};
}

inline NamedTexts dealt_identity(const FeedOptions& options, const Layout& layout) {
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
