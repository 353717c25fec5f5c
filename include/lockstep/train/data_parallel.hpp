#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/loss_scaler.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <string_view>

namespace lockstep {

struct DataParallelOptions {
  /// The same gradients, bit for bit, on any number of ranks, in steps that `begin_step` begins. Calls
  /// `enable_full_determinism` unless the program already has.
  bool full_determinism = false;
  /// Keys the default generators by step and micro-batch, as `Run` does, so that dropout does not depend on
  /// the layout. Needs `begin_step`. Left out, ranks that were seeded alike get generators that differ; under
  /// full determinism, each step's key is drawn from the main rank's.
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
  /// The most ranks that the run will use, as in RunOptions. A Loader or a DistributedSampler needs the same
  /// value.
  std::optional<int> max_ranks{};
  /// Sharding and master weights are as in RunOptions and UpdateOptions. Both apply to the optimizers that
  /// the constructor is given.
  bool shard_optimizer = false;
  bool master_weights = true;
};

namespace detail {

struct ParallelSettings;
class TrainedModel;
class Trainer;

}  // namespace detail

/// Averages a model's gradients over the micro-batches of all ranks, with the reduction that `Run` uses, for
/// a loop that has its own data and optimizer. Backward aside, every rank makes the same calls.
class DataParallel {
 public:
  using State = UpdateState;

  /// Collective. Gives every rank the main rank's weights.
  DataParallel(const Group& group, const ModelRef& model, const DataParallelOptions& options = {});
  /// Collective. For a loop that calls `update`. The optimizers must outlive this object. Make it before they
  /// are resumed.
  DataParallel(const Group& group, const ModelRef& model, const Optimizers& optimizers,
               const DataParallelOptions& options = {});
  DataParallel(const DataParallel&) = delete;
  DataParallel& operator=(const DataParallel&) = delete;
  ~DataParallel();

  /// Optional, before a step's first forward. Says that `steps_done` steps came before it, and that it has
  /// `micro_batches` over all ranks. Returns which of those are this rank's: call backward once for each, in
  /// order. Only then can buckets be sent during the last backward, and the result be that of `Run` on any
  /// layout.
  std::ranges::iota_view<std::int64_t, std::int64_t> begin_step(std::int64_t steps_done,
                                                                std::int64_t micro_batches);

  /// Backward for a loss that is the mean over `weight` samples or tokens, as LibTorch's are by default. It
  /// ends the micro-batch. The step's loss is the weighted mean over those of all ranks.
  void backward_mean(const at::Tensor& loss, const Number& weight);
  /// Backward for a loss that is the sum over `weight` samples or tokens.
  void backward_sum(const at::Tensor& loss, const Number& weight);

  /// Any one rank may call this: the step is then skipped on all, and that rank may leave out its other
  /// micro-batches.
  void skip_update();

  /// Collective, also on a rank with no micro-batch. Ends the step, and puts the gradients of its mean loss,
  /// unscaled and clipped, on the parameters. They are valid until the next step begins. If the step is
  /// skipped, or no rank used a parameter, there is no gradient, and an optimizer leaves the parameter alone.
  UpdateResult reduce();

  /// Collective. In place of `reduce`, if the constructor had optimizers: also steps those, and clears the
  /// gradients.
  UpdateResult update();

  /// 1 unless there is a `loss_scaler`.
  double loss_scale() const;

  /// In the next backward, a hook sees the gradient of the micro-batch's summed loss times this.
  double gradient_scale() const;

  /// Call between steps. The state is the same on every rank, and resumes on any layout. Shards and master
  /// weights are not in it, so with those it is refused unless a Checkpointer has the optimizers.
  State state() const;
  void restore(const State& state);

 private:
  DataParallel(const Group& group, const ModelRef& model, const DataParallelOptions& options,
               const Optimizers* optimizers);

  UpdateResult end_step();

  void require_between_steps(std::string_view call) const;
  void open_step(std::int64_t steps_done, std::optional<std::int64_t> micro_batches);

  /// Does nothing if a step is open.
  void open_uncounted_step();

  void backward(detail::Aggregation aggregation, const at::Tensor& loss, const Number& weight);

  Group group_;
  DataParallelOptions options_;
  ModelRef module_;
  bool has_batch_norm_;
  std::unique_ptr<detail::Trainer> trainer_;
  std::shared_ptr<detail::TrainedModel> model_;
  std::shared_ptr<detail::ParallelSettings> announced_;
  std::int64_t steps_here_ = 0;  ///< The steps that this object has reduced.
  bool warned_of_layout_ = false;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/data_parallel_inl.hpp>
#endif
