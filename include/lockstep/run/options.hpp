#pragma once

#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/feed.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/report/reporter.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/reducer.hpp>

#include <chrono>
#include <csignal>
#include <optional>
#include <vector>

namespace lockstep {

/// When to pause a run before its end: it finishes the step, writes a checkpoint and leaves the loop.
struct StopOptions {
  /// Once this many steps of the run are done, counting those before a resume.
  std::optional<std::int64_t> after_steps{};
  /// Wall-clock time from the making of the `Run`.
  std::optional<std::chrono::duration<double>> time_limit{};
  /// When any rank receives one of these.
  std::vector<int> signals{SIGTERM, SIGINT, SIGUSR1};
};

struct RunOptions {
  std::uint64_t seed = 0;
  /// Samples in a step, over all ranks: a number or a schedule.
  BatchSchedule batch = 1;
  /// Samples in one forward and backward. Required.
  std::int64_t micro_batch = 0;
  /// In steps, updates, samples, tokens or epochs. Left out, the run goes on until it is stopped.
  std::optional<Amount> length{};
  /// Left out, a step's tokens are the sum of the weights given to backward.
  std::optional<std::int64_t> tokens_per_sample{};
  EpochEnd epoch_end = EpochEnd::short_step;
  std::optional<std::int64_t> max_steps_per_epoch{};
  Precision precision = Precision::fp32;
  /// The same weights, bit for bit, on any number of ranks.
  bool full_determinism = false;
  /// Compute threads on each rank. Left out: 1 under full determinism, else as `launch` set them.
  std::optional<int> threads{};

  CheckpointOptions checkpoints{};
  LoaderOptions loader{};
  ReportOptions report{};
  StopOptions stop{};
  ReductionOptions reduction{};
  /// Steps between checks that all ranks still hold the same weights. 0: never.
  std::int64_t check_replicas_every = 1000;
};

namespace detail {

inline void require_count(std::string_view name, const std::optional<std::int64_t>& value) {
  require(value.value_or(1) > 0, "Run: {} is {}; give 1 or more", name, value.value_or(1));
}

inline void require_amount(std::string_view name, const std::optional<Amount>& amount) {
  if (!amount || (amount->unit != Unit::fraction && amount->count > 0)) return;
  fail("Run: {} is {}; give 1 or more steps, updates, samples, tokens or epochs", name, to_string(*amount));
}

inline const RunOptions& validated(const RunOptions& options) {
  require_count("micro_batch", options.micro_batch);
  require_amount("length", options.length);
  require_count("tokens_per_sample", options.tokens_per_sample);
  require_count("max_steps_per_epoch", options.max_steps_per_epoch);
  require_count("threads", options.threads);
  require_amount("checkpoints.every", options.checkpoints.every);
  require_count("stop.after_steps", options.stop.after_steps);
  require_count("reduction.bucket_bytes", options.reduction.bucket_bytes);
  require(options.check_replicas_every >= 0,
          "Run: check_replicas_every is {}; give a number of steps, or 0 for never",
          options.check_replicas_every);
  if (const auto& limit = options.stop.time_limit) {
    require(limit->count() > 0, "Run: stop.time_limit is {} s; give a positive time", limit->count());
  }
  if (options.checkpoints.every && options.checkpoints.directory.empty()) {
    fail("Run: checkpoints.every is {}, but there is nowhere to save; set checkpoints.directory",
         to_string(*options.checkpoints.every));
  }
  const auto micro_batches = divide_up(options.batch.largest_size(), options.micro_batch);
  require(micro_batches <= SumTree::most_leaves,
          "Run: a step would have {} micro-batches; raise micro_batch to get {} at most", micro_batches,
          SumTree::most_leaves);
  return options;
}

inline FeedOptions feed_options(const RunOptions& options) {
  return {.seed = options.seed,
          .batch = options.batch,
          .micro_batch = options.micro_batch,
          .epoch_end = options.epoch_end,
          .max_steps_per_epoch = options.max_steps_per_epoch,
          .loader = options.loader};
}

}  // namespace detail
}  // namespace lockstep
