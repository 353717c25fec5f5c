#pragma once

#include <lockstep/checkpoint/options.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/report/reporter.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/update.hpp>

#include <chrono>
#include <csignal>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <vector>

namespace lockstep {

/// Steps by their numbers, which count from 1. Both ends are included.
struct StepRange {
  std::int64_t first = 0;
  std::int64_t last = 0;

  bool contains(std::int64_t step) const { return first <= step && step <= last; }
};

/// When to pause a run before its end: it finishes the step, writes a checkpoint and leaves the loop.
struct StopOptions {
  /// Once this many steps of the run are done, counting those before a resume.
  std::optional<std::int64_t> after_steps{};
  /// Wall-clock time from the making of the `Run`.
  std::optional<std::chrono::duration<double>> time_limit{};
  /// When any rank receives one of these. SIGHUP stays ignored if it is, as under nohup.
  std::vector<int> signals{SIGTERM, SIGINT, SIGUSR1, SIGHUP};
};

/// A trace of the main rank from LibTorch's profiler, with lockstep's phases named in it.
struct ProfileOptions {
  std::filesystem::path file{};
  /// Left out: the first 5 steps that the process takes.
  std::optional<StepRange> steps{};
};

struct RunOptions {
  std::uint64_t seed = 0;
  /// Samples in a step, over all ranks: a number or a schedule. Left out: one micro-batch.
  BatchSchedule batch{};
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
  /// Steps between checks that all ranks still hold the same weights. They also come early on, before a save
  /// and at the end. 0: never.
  std::int64_t check_replicas_every = 1000;
  /// The program's own settings, such as a model's number of heads, to be compared at a resume.
  RunSettings settings{};
  /// Steps in a row that may have no weight, or add nothing to a length in updates or tokens, before the run
  /// gives up. 0: any.
  std::int64_t max_idle_steps = 1000;
  /// The most ranks that the run will use. Under full determinism it bounds the memory for gradients, and
  /// decides the bits.
  std::optional<int> max_ranks{};
  /// Each parameter's optimizer state is kept, and stepped, by one rank. It may change at a resume.
  bool shard_optimizer = false;
  /// Steps whose samples are consumed, but neither loaded nor trained on. The loop does not see them.
  std::vector<StepRange> pass_over{};
  /// A file for digests of each step's data, losses, gradients and weights, which `diff_runs` compares.
  std::filesystem::path fingerprints{};
  ProfileOptions profile{};
};

/// Why the loop over a run's steps ended. The same on every rank.
enum class Ending {
  none,         ///< The loop has not ended, or was left by `break`.
  finished,     ///< The run reached its length or the end of its data, or `finish` was called.
  stopped,      ///< By `request_stop` or `stop.after_steps`.
  interrupted,  ///< By a signal or `stop.time_limit`. Under `launch`, the loop throws `Interrupted`.
};

}  // namespace lockstep
