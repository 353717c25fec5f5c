#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// What is known of a source's steps without reading any.
class StepOrder {
 public:
  virtual ~StepOrder() = default;

  /// What must be equal on all ranks and on resume.
  virtual NamedTexts identity() const = 0;
  /// Of a run that has come to `start`, perhaps under other options.
  virtual RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                           const Progress& start) const = 0;

  /// Where a run goes on whose batch or data have changed. The position of `saved` counts from the start of
  /// its epoch, if its source could restart.
  virtual Progress carry_over(const Progress& saved) const = 0;
};

/// A step, and this rank's part in it.
struct StepShare {
  PlannedStep plan{};              ///< Its size counts the real samples of all ranks.
  std::int64_t micro_batches = 0;  ///< Of all ranks.
  Range own{};                     ///< This rank's micro-batches.
                                   /// How many of those have samples: fewer once its own data runs out.
  std::int64_t local_micro_batches = 0;
  std::int64_t local_samples = 0;
  std::int64_t left_unused = 0;  ///< Samples that the epoch leaves, if it ends here and they are known.
};

inline StepPlan plan_of(const BatchOptions& options, std::optional<std::int64_t> dataset_size,
                        const Progress& start = {}) {
  return StepPlan({.dataset_size = dataset_size,
                   .batch = options.batch,
                   .epoch_end = options.epoch_end,
                   .max_steps_per_epoch = options.max_steps_per_epoch,
                   .start = start});
}

/// For a progress that was made under other options, and whose position counts from the start of its epoch.
/// Goes on to the next epoch if this one has no step left in its `size`.
inline Progress fit_to_epoch(Progress progress, std::optional<std::int64_t> size,
                             const BatchOptions& options) {
  const auto least = options.epoch_end == EpochEnd::drop ? options.batch.size_at(progress.samples) : 1;
  const bool capped = options.max_steps_per_epoch && progress.steps_in_epoch >= *options.max_steps_per_epoch;
  if (!capped && (!size || progress.position + least <= *size)) return progress;
  return {.steps = progress.steps, .samples = progress.samples, .epoch = progress.epoch + 1};
}

/// The same for a source whose position goes on from epoch to epoch.
inline Progress fit_to_cap(const Progress& progress, const BatchOptions& options) {
  auto fitted = fit_to_epoch(progress, std::nullopt, options);
  fitted.position = progress.position;
  return fitted;
}

/// Whether the step after `before` is the last that `max_steps_per_epoch` allows.
inline bool reaches_cap(const BatchOptions& options, const Progress& before) {
  return options.max_steps_per_epoch && before.steps_in_epoch + 1 >= *options.max_steps_per_epoch;
}

inline std::int64_t micro_batch_of(const BatchOptions& options, const Layout& layout) {
  return options.micro_batch ? *options.micro_batch
                             : divide_up(options.batch.largest_size(), layout.replicas());
}

inline void validate_batch_options(const BatchOptions& options) {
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
inline void require_keyed_order(const BatchOptions& options, std::string_view source) {
  require(options.loader.order == Order::keyed,
          "LoaderOptions: order is Order::pytorch, which shuffles a whole dataset, but the source is {}; use "
          "Order::keyed",
          source);
  require(
      std::holds_alternative<std::monostate>(options.loader.sampling),
      "LoaderOptions: sampling is set, which draws from a whole dataset, but the source is {}; leave it out",
      source);
}

/// A step cut into micro-batches, and which of its samples are this rank's.
inline std::pair<StepShare, Range> cut_step(const PlannedStep& plan, const BatchOptions& options,
                                            const Layout& layout) {
  const auto micro_batch = micro_batch_of(options, layout);
  const auto count = divide_up(plan.size, micro_batch);
  const auto share = StepChains(count, options.max_ranks).share(layout.replica(), layout.replicas());
  const Range own{std::min(share.begin * micro_batch, plan.size),
                  std::min(share.end * micro_batch, plan.size)};
  return {{.plan = plan,
           .micro_batches = count,
           .own = share,
           .local_micro_batches = share.size(),
           .local_samples = own.size()},
          own};
}

/// For sources that have no StepPlan. Their position counts from the start of the epoch.
inline PlannedStep step_from(const Progress& before, std::int64_t size, std::int64_t epoch,
                             std::int64_t position) {
  return {.before = before,
          .size = size,
          .after = {.steps = before.steps + 1,
                    .samples = before.samples + size,
                    .position = position,
                    .epoch = epoch,
                    .steps_in_epoch = epoch == before.epoch ? before.steps_in_epoch + 1 : 0}};
}

/// What keys the generators of consecutive samples.
struct SampleKeys {
  std::uint64_t seed = 0;
  std::int64_t first_position = 0;

  SampleKeys from(std::int64_t sample) const { return {seed, first_position + sample}; }
};

/// This rank's part of a step, before loading. A `SampleRef` is an index into a dataset, or an item of a
/// stream.
template <class SampleRef>
struct ReadStep {
  StepShare step{};
  std::vector<SampleRef> samples{};
  SampleKeys keys{};
  bool exhausted = false;  ///< This rank's own stream has nothing after these samples.
};

enum class StepAgreement {
  go_on,
  reopen,  ///< What was read beyond this step must be discarded. Reading stops, and reopen() is called.
  ended,   ///< There is no such step.
};

/// Decides the steps of one kind of source.
template <class SampleRef>
class StepReader : public StepOrder {
 public:
  virtual void start(const Progress& progress) = 0;
  /// Runs ahead of the loop, on one thread at a time.
  virtual std::optional<ReadStep<SampleRef>> read() = 0;

  /// On the loop's thread, for readers that need a collective to know a step. Completes `step`.
  virtual StepAgreement agree(const ReadStep<SampleRef>& /*read*/, StepShare& /*step*/) {
    return StepAgreement::go_on;
  }
  virtual void reopen(StepShare& /*step*/) {}
};

// For ranks that each read their own data. A step of B samples has B slots, assigned to the ranks
// round-robin. A rank that has run out leaves its slots empty. The position counts slots, empty ones too, so
// every rank can work out from it how far it has read.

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
