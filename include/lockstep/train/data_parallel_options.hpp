#pragma once

#include <lockstep/train/loss_scaler.hpp>
#include <lockstep/train/reduction_options.hpp>

#include <cstdint>
#include <optional>

namespace lockstep {

struct DataParallelOptions {
  /// The same gradients, bit for bit, on any number of ranks, in steps that `begin_step` begins. Calls
  /// `enable_full_determinism` unless the program already has.
  bool full_determinism = false;
  /// Keys the default generators by step and micro-batch, as `Run` does, so that dropout does not depend on
  /// the layout. Needs `begin_step`. Left out, the generators are not touched.
  std::optional<std::uint64_t> seed{};
  /// Gradients whose joint 2-norm is larger are scaled down to it.
  std::optional<double> max_grad_norm{};
  /// Steps in a row that are skipped for a non-finite loss or gradient before `NumericError` is thrown.
  std::int64_t max_non_finite = 10;
  /// For fp16: losses are scaled, and a step that overflows is skipped. Its floor replaces `max_non_finite`.
  std::optional<LossScalerOptions> loss_scaler{};
  /// Roughly a micro-batch's weight, to keep the first step's gradients within fp16's range. `Run` uses
  /// `micro_batch` times `tokens_per_sample`.
  double expected_weight = 1;
  ReductionOptions reduction{};
  /// Steps between checks that all ranks still hold the same weights, which also come early on. 0: never.
  std::int64_t check_replicas_every = 1000;
  /// As in RunOptions. Give a Loader or a DistributedSampler the same.
  std::optional<int> max_ranks{};
  /// As in RunOptions and UpdateOptions. These two need the optimizers in the constructor.
  bool shard_optimizer = false;
  bool master_weights = false;
};

}  // namespace lockstep
