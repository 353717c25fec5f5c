#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/step/control_message.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/train/data_parallel_options.hpp>
#include <lockstep/train/model_ref.hpp>
#include <lockstep/train/number.hpp>
#include <lockstep/train/optimizers.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <string_view>

namespace lockstep {

namespace detail {
class StepState;
class TrainedModel;
}  // namespace detail

/// Averages a model's gradients over the micro-batches of all ranks, with the reduction that `Run` uses, for
/// a loop that has its own data and optimizer. Backward aside, every rank makes the same calls.
class DataParallel {
 public:
  using State = UpdateState;

  /// Collective. Gives every rank the main rank's weights.
  DataParallel(const Group& group, const ModelRef& model, const DataParallelOptions& options = {});
  /// The same for a loop that calls `update`. The optimizers must outlive it. Make it before they are
  /// resumed.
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
  /// The same for a loss that is the sum over `weight` samples or tokens.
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

  /// Between steps. It is the same on every rank, and resumes on any layout.
  State state() const;
  void restore(const State& state);

 private:
  DataParallel(const Group& group, const ModelRef& model, const DataParallelOptions& options,
               const Optimizers* optimizers);

  UpdateResult end_step();
  void warn_of_unkeyed_draws();
  void require_between_steps(std::string_view call) const;
  void open_step(std::int64_t steps_done, std::optional<std::int64_t> micro_batches);

  /// Does nothing if a step is open.
  void open_uncounted_step();

  void backward(detail::Aggregation aggregation, const at::Tensor& loss, const Number& weight);

  Group group_;
  DataParallelOptions options_;
  ModelRef module_;
  std::unique_ptr<detail::StepState> step_;
  std::unique_ptr<detail::TrainedModel> model_;
  detail::Range own_;                      ///< This rank's micro-batches in the step.
  std::int64_t steps_here_ = 0;            ///< Those that this object has reduced.
  std::optional<GeneratorState> unkeyed_;  ///< As a step began that should draw nothing from them.
  bool warned_of_layout_ = false;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/data_parallel_inl.hpp>
#endif
