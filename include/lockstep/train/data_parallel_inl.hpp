#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/run/detail/settings.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/data_parallel.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/detail/replicas.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/loss_scaler.hpp>
#include <lockstep/train/model.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/Context.h>
#include <ATen/core/Tensor.h>
#include <fmt/format.h>

#include <cmath>
#include <cstdint>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {
namespace detail {

/// Collective.
inline const DataParallelOptions& agreed_on(const Group& group, const DataParallelOptions& options) {
  require(options.reduction.bucket_bytes >= 1, "DataParallel: reduction.bucket_bytes is {}; give 1 or more",
          options.reduction.bucket_bytes);
  require(options.expected_weight > 0 && std::isfinite(options.expected_weight),
          "DataParallel: expected_weight is {}; give a number above 0", options.expected_weight);
  require(options.check_replicas_every >= 0,
          "DataParallel: check_replicas_every is {}; give a number of steps, or 0 for never",
          options.check_replicas_every);
  const auto& scaler = options.loss_scaler;
  require_agreement(group,
                    {{"full_determinism", fmt::to_string(options.full_determinism)},
                     {"seed", text_of(options.seed)},
                     {"max_grad_norm", text_of(options.max_grad_norm)},
                     {"max_non_finite", fmt::to_string(options.max_non_finite)},
                     {"loss_scaler",
                      scaler ? fmt::format("{} {} {} {} {}", scaler->initial_scale, scaler->growth_factor,
                                           scaler->backoff_factor, scaler->growth_interval, scaler->min_scale)
                             : "none"},
                     {"check_replicas_every", fmt::to_string(options.check_replicas_every)},
                     {"max_ranks", text_of(options.max_ranks)},
                     {"shard_optimizer", fmt::to_string(options.shard_optimizer)},
                     {"master_weights", fmt::to_string(options.master_weights)},
                     {"expected_weight", fmt::to_string(options.expected_weight)},
                     {"reduction.bucket_bytes", fmt::to_string(options.reduction.bucket_bytes)}});
  check_max_ranks("DataParallel", group, options.max_ranks, options.full_determinism);
  if (options.full_determinism) warn_of_unlike_devices(group);
  return options;
}

/// Collective.
inline std::unique_ptr<TrainedModel> make_trained_model(const Group& group, const ModelRef& model,
                                                        const DataParallelOptions& options,
                                                        const Optimizers* optimizers) {
  const TrainedModelOptions trained{
      .update = {.max_grad_norm = options.max_grad_norm,
                 .max_non_finite = options.max_non_finite,
                 .loss_scaler = options.loss_scaler.value_or(LossScalerOptions{}),
                 .master_weights = options.master_weights},
      .reduction = options.reduction,
      .full_determinism = options.full_determinism,
      .loss_scaling = options.loss_scaler.has_value(),
      .expected_weight = options.expected_weight,
      .max_ranks = options.max_ranks,
      .shard_optimizer = options.shard_optimizer};
  if (optimizers != nullptr)
    return std::make_unique<TrainedModel>(group, "DataParallel", model, trained, *optimizers,
                                          [] { return nullptr; });
  require(
      !options.shard_optimizer && !options.master_weights,
      "DataParallel: {} is set, which needs the optimizers; give them to the constructor, and call update()",
      options.shard_optimizer ? "shard_optimizer" : "master_weights");
  return std::make_unique<TrainedModel>(group, "DataParallel", model, trained);
}

/// For a rank whose backward calls do not match its share.
inline std::string_view max_ranks_hint(const DataParallelOptions& options) {
  return options.max_ranks ? ". A sampler or a Loader needs the same max_ranks" : "";
}

}  // namespace detail

LOCKSTEP_INLINE DataParallel::DataParallel(const Group& group, const ModelRef& model,
                                           const DataParallelOptions& options)
    : DataParallel(group, model, options, nullptr) {}

LOCKSTEP_INLINE DataParallel::DataParallel(const Group& group, const ModelRef& model,
                                           const Optimizers& optimizers, const DataParallelOptions& options)
    : DataParallel(group, model, options, &optimizers) {}

LOCKSTEP_INLINE DataParallel::DataParallel(const Group& group, const ModelRef& model,
                                           const DataParallelOptions& options, const Optimizers* optimizers)
    : group_(group),
      options_(detail::agreed_on(group, options)),
      module_(model),
      step_(std::make_unique<detail::StepState>(group, options.seed)),
      model_(detail::make_trained_model(group, model, options, optimizers)) {
  if (options.full_determinism && !at::globalContext().deterministicAlgorithms()) {
    enable_full_determinism({.fill_uninitialized_memory = false});
  }
  detail::make_replicas_equal(group, "DataParallel", model);
  step_->enter_loop();
  ++detail::state_of(group).data_parallels;
}

LOCKSTEP_INLINE DataParallel::~DataParallel() { --detail::state_of(group_).data_parallels; }

LOCKSTEP_INLINE std::ranges::iota_view<std::int64_t, std::int64_t> DataParallel::begin_step(
    std::int64_t steps_done, std::int64_t micro_batches) {
  detail::require(steps_done >= 0, "DataParallel: steps_done is {}; give 0 or more", steps_done);
  detail::require(micro_batches >= 1 && micro_batches <= detail::SumTree::most_leaves,
                  "DataParallel: micro_batches is {}; give 1 to {}, counted over all ranks{}", micro_batches,
                  detail::SumTree::most_leaves,
                  micro_batches == 0 ? ". A sampler counts them only if it has a micro_batch" : "");
  require_between_steps("begin_step");
  // Ranks that disagreed would send buckets of unequal sizes. One that alone sees a change waits here, and
  // the watchdog reports it.
  if (micro_batches != step_->info().micro_batches) {
    detail::require_agreement(group_, {{"DataParallel: micro_batches", std::to_string(micro_batches)}});
  }
  model_->discard_gradients();
  model_->buffers().begin_pass();
  own_ = detail::StepChains(micro_batches, options_.max_ranks).share(group_.rank(), group_.size());
  open_step(steps_done, micro_batches);
  if (options_.full_determinism && !options_.seed && !warned_of_layout_ && own_.contains(0))
    unkeyed_ = generator_state(group_.device());
  return std::views::iota(own_.begin, own_.end);
}

LOCKSTEP_INLINE void DataParallel::backward_mean(const at::Tensor& loss, const Number& weight) {
  backward(detail::Aggregation::weighted_mean, loss, weight);
}

LOCKSTEP_INLINE void DataParallel::backward_sum(const at::Tensor& loss, const Number& weight) {
  backward(detail::Aggregation::weighted_sum, loss, weight);
}

LOCKSTEP_INLINE void DataParallel::skip_update() { step_->request_skip(); }

LOCKSTEP_INLINE UpdateResult DataParallel::reduce() {
  detail::require<UsageError>(
      !model_->has_optimizers(),
      "DataParallel: it was given the optimizers, so it steps them; call update() instead of reduce()");
  return end_step();
}

LOCKSTEP_INLINE UpdateResult DataParallel::update() {
  detail::require<UsageError>(
      model_->has_optimizers(),
      "DataParallel: it has no optimizer to step; give them to the constructor, or call reduce()");
  return end_step();
}

LOCKSTEP_INLINE UpdateResult DataParallel::end_step() {
  open_uncounted_step();
  if (step_->info().micro_batches) {
    const auto done = step_->micro_batch("reduce") - own_.begin;
    detail::require<UsageError>(
        done == own_.size() || step_->skip_requested(),
        "DataParallel: rank {} has {} of this step's micro-batches, but called backward for {}; give one "
        "that is to be left out a weight of 0, or call skip_update(){}",
        group_.rank(), own_.size(), done, detail::max_ranks_hint(options_));
    if (done < own_.size()) model_->buffers().put_back();
  } else {
    model_->buffers().begin_pass();  // So that all ranks take rank 0's as they are now.
  }
  model_->require_no_stray_gradient();
  warn_of_unkeyed_draws();
  step_->end_pass(true);
  auto result = model_->update(*step_);
  if (detail::is_replica_check_due(options_.check_replicas_every, step_->info().number, ++steps_here_)) {
    detail::require_equal_replicas(
        group_, module_,
        ". All ranks must also take every step, at the same rate; a sampler with Remainder::uneven needs a "
        "micro_batch for that");
  }
  return result;
}

LOCKSTEP_INLINE void DataParallel::warn_of_unkeyed_draws() {
  const auto before = std::exchange(unkeyed_, std::nullopt);
  if (!before || *before == generator_state(group_.device())) return;
  warned_of_layout_ = true;
  detail::warn(
      "DataParallel: step {} drew random numbers, as dropout does, and those depend on the number of ranks; "
      "set seed in its options",
      step_->info().number);
}

LOCKSTEP_INLINE double DataParallel::loss_scale() const { return model_->loss_scale(); }

LOCKSTEP_INLINE double DataParallel::gradient_scale() const { return model_->gradient_scale(); }

LOCKSTEP_INLINE DataParallel::State DataParallel::state() const { return model_->state(); }

LOCKSTEP_INLINE void DataParallel::restore(const State& state) {
  require_between_steps("restore");
  model_->restore(state);
}

LOCKSTEP_INLINE void DataParallel::require_between_steps(std::string_view call) const {
  step_->require_no_failed_update();
  detail::require<UsageError>(step_->phase() != detail::Phase::in_pass,
                              "DataParallel: {} was called within step {}; end that step with reduce() "
                              "first, after skip_update() if it failed",
                              call, step_->info().number);
}

LOCKSTEP_INLINE void DataParallel::open_step(std::int64_t steps_done,
                                             std::optional<std::int64_t> micro_batches) {
  model_->isolate(detail::state_of(group_).data_parallels > 1);
  model_->begin_step();
  model_->note_trainable();
  step_->begin_step({.number = steps_done + 1, .micro_batches = micro_batches});
  step_->begin_pass();
  step_->begin_micro_batch(own_.begin);
}

LOCKSTEP_INLINE void DataParallel::open_uncounted_step() {
  if (step_->phase() == detail::Phase::in_pass) return;
  step_->require_no_failed_update();
  detail::require<UsageError>(
      !options_.seed,
      "DataParallel: seed is {}, but generators can be keyed only if the step is known before its first "
      "forward; call begin_step(steps_done, micro_batches), or leave seed out",
      options_.seed.value_or(0));
  detail::require<UsageError>(!model_->buffers().has_sums(),
                              "DataParallel: a buffer is summed, so the step must be known before its first "
                              "forward; call begin_step(steps_done, micro_batches)");
  if (options_.full_determinism && group_.is_main() && !std::exchange(warned_of_layout_, true)) {
    detail::warn(
        "DataParallel: with no begin_step, full_determinism repeats its bits on this number of ranks only; "
        "call begin_step(steps_done, micro_batches) for the same bits on any");
  }
  model_->discard_reduced_gradients();
  own_ = {0, detail::max_count};
  open_step(step_->info().number, std::nullopt);
}

LOCKSTEP_INLINE void DataParallel::backward(detail::Aggregation aggregation, const at::Tensor& loss,
                                            const Number& weight) {
  open_uncounted_step();
  const auto index = step_->micro_batch("backward");
  detail::require<UsageError>(
      index < own_.end,
      "DataParallel: rank {} has {} of this step's micro-batches, but called backward once more; give "
      "begin_step their number over all ranks, and add the losses of one micro-batch{}",
      group_.rank(), own_.size(), detail::max_ranks_hint(options_));
  const auto end_micro_batch = [&] {
    if (step_->info().micro_batches) model_->buffers().end_micro_batch(index == 0);
    step_->begin_micro_batch(index + 1);
  };
  try {
    const Autocast no_autocast(group_.device(), Precision::fp32);
    model_->backward(*step_, aggregation, loss, weight);
  } catch (...) {
    if (model_->has_counted(index)) end_micro_batch();
    throw;
  }
  end_micro_batch();
}

}  // namespace lockstep
