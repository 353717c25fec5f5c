#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/named_texts.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/loader_options.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

struct FeedOptions {
  std::uint64_t seed = 0;
  BatchSchedule batch = 1;
  std::int64_t micro_batch = 1;
  EpochEnd epoch_end = EpochEnd::short_step;
  std::optional<std::int64_t> max_steps_per_epoch{};
  LoaderOptions loader{};

  StepPlan plan(std::optional<std::int64_t> dataset_size) const {
    return StepPlan({.dataset_size = dataset_size,
                     .batch = batch,
                     .epoch_end = epoch_end,
                     .max_steps_per_epoch = max_steps_per_epoch});
  }
  /// Whether the step after `before` is the last that its epoch is allowed.
  bool reaches_cap(const Progress& before) const {
    return max_steps_per_epoch && before.steps_in_epoch + 1 >= *max_steps_per_epoch;
  }
};

inline void validate(const FeedOptions& options) {
  const auto& loader = options.loader;
  require(options.micro_batch >= 1, "Loader: micro_batch is {}; give 1 or more", options.micro_batch);
  require(options.max_steps_per_epoch.value_or(1) >= 1, "Loader: max_steps_per_epoch is {}; give 1 or more",
          options.max_steps_per_epoch.value_or(1));
  require(loader.workers >= 0, "LoaderOptions: workers is {}; give 0 or more", loader.workers);
  require(loader.prefetch >= 1, "LoaderOptions: prefetch is {}; give 1 or more", loader.prefetch);
  require(loader.shuffle_buffer >= 0, "LoaderOptions: shuffle_buffer is {}; give 0 or more",
          loader.shuffle_buffer);
}

struct FedStep {
  PlannedStep plan{};              ///< Its size counts the real samples of all ranks.
  std::int64_t micro_batches = 0;  ///< Of all ranks.
  Range share{};                   ///< This rank's micro-batches.
  std::int64_t present = 0;        ///< How many of those exist: fewer when a rank that reads alone runs out.
  std::int64_t left_unused = 0;    ///< Samples that the epoch leaves, if it ends here and they are known.
};

/// A step cut into micro-batches, and which of its samples are this rank's.
inline std::pair<FedStep, Range> cut_step(const PlannedStep& plan, std::int64_t micro_batch,
                                          const Layout& layout) {
  const auto count = divide_up(plan.size, micro_batch);
  const auto share = share_of(count, layout.replica(), layout.replicas());
  return {{.plan = plan, .micro_batches = count, .share = share, .present = share.size()},
          {std::min(share.begin * micro_batch, plan.size), std::min(share.end * micro_batch, plan.size)}};
}

/// For sources that have no StepPlan. Their position counts from the start of the epoch.
inline PlannedStep advance(const Progress& before, std::int64_t size, std::int64_t epoch,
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

/// This rank's part of a step, before loading: indices into a dataset, or the items of a stream.
template <class Unit>
struct ReadStep {
  FedStep step{};
  std::vector<Unit> units{};
  SampleKeys keys{};
  bool exhausted = false;  ///< This rank's own stream has nothing after these units.
};

enum class Settled {
  go_on,
  reopen,  ///< What was read ahead of this step is void. Reading stops, and reopen() is called.
  ended,   ///< There is no such step.
};

/// Decides the steps of one kind of source.
template <class Unit>
class StepReader {
 public:
  virtual ~StepReader() = default;

  /// What must be equal on all ranks and on resume.
  virtual NamedTexts identity() const = 0;
  virtual RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample) const = 0;
  virtual void start(const Progress& progress) = 0;
  /// Runs ahead of the loop, on one thread at a time.
  virtual std::optional<ReadStep<Unit>> read() = 0;

  /// On the loop's thread, for ranks that must talk to know a step. Completes `step`.
  virtual Settled settle(const ReadStep<Unit>& /*read*/, FedStep& /*step*/) { return Settled::go_on; }
  virtual void reopen(FedStep& /*step*/) {}
};

}  // namespace lockstep::detail
