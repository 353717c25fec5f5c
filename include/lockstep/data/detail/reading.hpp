// What the readers share.
#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/plan/detail/step_rule.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <utility>
#include <variant>

namespace lockstep::detail {

inline void validate_batch_options(const ReadOptions& options) {
  const auto& loader = options.loader;
  require(options.micro_batch.value_or(1) >= 1, "Loader: micro_batch is {}; give 1 or more",
          options.micro_batch.value_or(1));
  require(options.max_steps_per_epoch.value_or(1) >= 1, "Loader: max_steps_per_epoch is {}; give 1 or more",
          options.max_steps_per_epoch.value_or(1));
  require(options.max_ranks.value_or(1) >= 1, "Loader: max_ranks is {}; give 1 or more",
          options.max_ranks.value_or(1));
  require(loader.workers >= 0, "LoaderOptions: workers is {}; give 0 or more", loader.workers);
  require(loader.prefetch >= 1, "LoaderOptions: prefetch is {}; give 1 or more", loader.prefetch);
  require(loader.shuffle_buffer >= 0, "LoaderOptions: shuffle_buffer is {}; give 0 or more",
          loader.shuffle_buffer);
}

/// For the sources that only the keyed order can shuffle.
inline void require_keyed_order(const ReadOptions& options, std::string_view source) {
  require(!options.loader.lengths,
          "LoaderOptions: lengths are set, which sort the steps of a whole dataset, but the source is {}; "
          "leave them out",
          source);
  require(options.loader.order == Order::keyed,
          "LoaderOptions: order is Order::pytorch, which shuffles a whole dataset, but the source is {}; use "
          "Order::keyed",
          source);
  require(
      std::holds_alternative<std::monostate>(options.loader.sampling),
      "LoaderOptions: sampling is set, which draws from a whole dataset, but the source is {}; leave it out",
      source);
}

inline std::int64_t micro_batch_of(const ReadOptions& options, const Layout& layout) {
  return options.micro_batch ? *options.micro_batch
                             : divide_up(options.batch.largest_size(), layout.replicas());
}

inline StepPlan plan_of(const ReadOptions& options, std::optional<std::int64_t> dataset_size,
                        const Progress& start = {}) {
  return StepPlan({.dataset_size = dataset_size,
                   .batch = options.batch,
                   .epoch_end = options.epoch_end,
                   .max_steps_per_epoch = options.max_steps_per_epoch,
                   .start = start});
}

/// The rule for a source that all ranks read in one order.
inline StepRule global_rule(const ReadOptions& options) {
  return {options.batch, tail_of(options.epoch_end), options.max_steps_per_epoch};
}

/// Fits a progress that was made under other options, and whose position counts from the start of its epoch:
/// goes on to the next epoch if this one has no step left. A source that `restarts` then begins at position
/// 0.
inline Progress fit_to_epoch(const StepRule& rule, const Progress& progress, std::optional<std::int64_t> size,
                             bool restarts) {
  if (rule.has_step(progress, size && restarts ? *size - progress.position : max_count)) return progress;
  return {.steps = progress.steps,
          .samples = progress.samples,
          .position = restarts ? 0 : progress.position,
          .epoch = progress.epoch + 1};
}

/// A step cut into micro-batches, and which of its samples are this rank's.
inline std::pair<StepShare, Range> cut_step(const PlannedStep& plan, const ReadOptions& options,
                                            const Layout& layout) {
  const MicroBatches cut(plan.size, micro_batch_of(options, layout), options.for_batch_norm);
  const auto [count, own, samples] = replica_share(cut, layout, options.max_ranks);
  return {{.plan = plan,
           .micro_batches = count,
           .own = own,
           .local_micro_batches = own.size(),
           .local_samples = samples.size(),
           .cut = cut,
           .first_in_cut = own.begin},
          samples};
}

// The rest is for ranks that each read their own data. A step of B samples has B slots, assigned to the ranks
// round-robin. A rank that has run out leaves its slots empty. The position counts slots, empty ones too, so
// every rank can work out from it how far it has read.

inline StepRule per_rank_rule(const ReadOptions& options) {
  return {options.batch, Tail::pad, options.max_steps_per_epoch};
}

/// How many of `ranks` must have run out for the epoch to end.
constexpr int ranks_to_end_epoch(Imbalance imbalance, int ranks) {
  return imbalance == Imbalance::drain ? ranks : 1;
}

/// How many of the first `position` slots go to one of `ranks`.
constexpr std::int64_t slots_of_rank(std::int64_t position, std::int64_t rank, std::int64_t ranks) {
  return (position + ranks - 1 - rank) / ranks;
}

/// A step of `slots` in which this rank has `own` samples. All ranks are given as many micro-batches.
inline StepShare cut_round_robin_step(const PlannedStep& plan, std::int64_t slots, std::int64_t own,
                                      const ReadOptions& options, const Layout& layout) {
  const auto micro_batch = micro_batch_of(options, layout);
  const MicroBatches cut(own, micro_batch, options.for_batch_norm);
  const auto count = divide_up(divide_up(slots, layout.replicas()), micro_batch) * layout.replicas();
  return {.plan = plan,
          .micro_batches = count,
          .own = share_of(count, layout.replica(), layout.replicas()),
          .local_micro_batches = cut.count(),
          .local_samples = own,
          .cut = cut};
}

inline SampleKeys per_rank_keys(std::uint64_t seed, const Progress& before, const Layout& layout) {
  return {derive_seed(seed, Purpose::sample, before.epoch, layout.replica()),
          slots_of_rank(before.position, layout.replica(), layout.replicas())};
}

inline SourceShape::PerRank per_rank_shape(const ReadOptions& options, const Layout& layout) {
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
  return {layout.replicas(), options.loader.imbalance};
}

}  // namespace lockstep::detail
