#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/detail/weak_index.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/data_parallel.hpp>
#include <lockstep/train/detail/replicas.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/detail/trainer.hpp>
#include <lockstep/train/detail/update_settings.hpp>
#include <lockstep/train/loss_scaler.hpp>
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

inline NamedTexts deciding_settings(const DataParallelOptions& options) {
  const auto& scaler = options.loss_scaler;
  return {{"full_determinism", fmt::to_string(options.full_determinism)},
          {"seed", text_of(options.seed)},
          {"max_grad_norm", text_of(options.max_grad_norm)},
          {"max_non_finite", fmt::to_string(options.max_non_finite)},
          {"loss_scaler", scaler ? describe_scaling(*scaler) : "none"},
          {"max_ranks", text_of(options.max_ranks)},
          {"master_weights", fmt::to_string(options.master_weights)}};
}

/// Collective.
inline const DataParallelOptions& agreed_on(const Group& group, const DataParallelOptions& options) {
  auto settings = deciding_settings(options);
  settings.insert(
      settings.end(),
      {{"initial_scale", fmt::to_string(options.loss_scaler.value_or(LossScalerOptions{}).initial_scale)},
       {"check_replicas_every", fmt::to_string(options.check_replicas_every)},
       {"shard_optimizer", fmt::to_string(options.shard_optimizer)},
       {"expected_weight", fmt::to_string(options.expected_weight)},
       {"reduction.bucket_bytes", fmt::to_string(options.reduction.bucket_bytes)},
       {"reduction.overlap", fmt::to_string(options.reduction.overlap)}});
  require_agreement(group, settings);
  return options;
}

inline UpdateSettings update_settings_of(const DataParallelOptions& options) {
  return {.who = "DataParallel",
          .seed = options.seed,
          .loss_scaling = options.loss_scaler.has_value(),
          .expected_weight = options.expected_weight,
          .reduction = options.reduction,
          .full_determinism = options.full_determinism,
          .max_ranks = options.max_ranks,
          .shard_optimizer = options.shard_optimizer,
          .check_replicas_every = options.check_replicas_every};
}

/// Collective. Gives a rank that has the main rank's seed generators of its own, so that dropout differs
/// between them.
inline void separate_generators(const Group& group) {
  const auto seed = default_generator(c10::kCPU).current_seed();
  if (group.broadcast(seed) == seed && !group.is_main())
    rekey_default_generators(derive_seed(draw_key(), Purpose::rank, group.rank()), group.device());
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
      has_batch_norm_(detail::has_batch_norm(*model)),
      trainer_(std::make_unique<detail::Trainer>(group, detail::update_settings_of(options))) {
  detail::require(optimizers != nullptr || !options.shard_optimizer,
                  "DataParallel: shard_optimizer is set, which needs the optimizers; give them to the "
                  "constructor, and call update()");
  const UpdateOptions update{.max_grad_norm = options.max_grad_norm,
                             .max_non_finite = options.max_non_finite,
                             .loss_scaler = options.loss_scaler.value_or(LossScalerOptions{}),
                             .master_weights = options.master_weights};
  model_ = trainer_->add_trained("DataParallel", model, update, optimizers, nullptr);
  if (options.full_determinism && !at::globalContext().deterministicAlgorithms())
    enable_full_determinism({.fill_uninitialized_memory = false});
  if (!options.seed && !options.full_determinism) detail::separate_generators(group);
  trainer_->enter_loop(nullptr);
  announced_ = std::make_shared<detail::ParallelSettings>(
      detail::ParallelSettings{detail::deciding_settings(options), options.seed.has_value(),
                               [this] { model_->buffers().note_start(); }});
  detail::WeakIndex<detail::ParallelSettings>::add(&*model, announced_);
  ++detail::state_of(group).data_parallels;
  if (has_batch_norm_) ++detail::batch_norm_users;
}

LOCKSTEP_INLINE DataParallel::~DataParallel() {
  --detail::state_of(group_).data_parallels;
  if (has_batch_norm_) --detail::batch_norm_users;
}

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
  if (micro_batches != trainer_->state().info().micro_batches) {
    detail::require_agreement(group_, {{"DataParallel: micro_batches", std::to_string(micro_batches)}});
  }
  model_->discard_gradients();
  if (options_.full_determinism && !options_.seed)
    trainer_->state().set_seed(group_.broadcast(detail::draw_key()));
  open_step(steps_done, micro_batches);
  const auto own = trainer_->state().info().own;
  return std::views::iota(own.begin, own.end);
}

LOCKSTEP_INLINE void DataParallel::backward_mean(const at::Tensor& loss, const Number& weight) {
  backward(detail::Aggregation::weighted_mean, loss, weight);
}

LOCKSTEP_INLINE void DataParallel::backward_sum(const at::Tensor& loss, const Number& weight) {
  backward(detail::Aggregation::weighted_sum, loss, weight);
}

LOCKSTEP_INLINE void DataParallel::skip_update() { trainer_->request_skip(); }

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
  const auto& step = trainer_->state().info();
  const auto done = trainer_->micro_batch("reduce") - step.own.begin;
  detail::require<UsageError>(
      !step.micro_batches || done == step.own.size() || trainer_->state().skip_requested(),
      "DataParallel: rank {} has {} of this step's micro-batches, but called backward for {}; give one "
      "that is to be left out a weight of 0, or call skip_update(){}",
      group_.rank(), step.own.size(), done, detail::max_ranks_hint(options_));
  model_->require_no_stray_gradient();
  trainer_->end_pass();
  auto result = trainer_->update(*model_);
  if (options_.full_determinism && !step.micro_batches && steps_here_ == 0)
    detail::separate_generators(group_);
  if (detail::is_replica_check_due(options_.check_replicas_every, step.number, ++steps_here_)) {
    detail::require_equal_replicas(group_, detail::unique_weights(*module_),
                                   ". All ranks must also take every step, at the same rate");
  }
  return result;
}

LOCKSTEP_INLINE double DataParallel::loss_scale() const { return model_->loss_scale(); }

LOCKSTEP_INLINE double DataParallel::gradient_scale() const { return model_->gradient_scale(); }

LOCKSTEP_INLINE DataParallel::State DataParallel::state() const {
  detail::require<UsageError>(!model_->has_unsaved_optimizer_state(),
                              "DataParallel: with {}, torch::save cannot hold all of the optimizers' state; "
                              "give them to a Checkpointer",
                              options_.shard_optimizer ? "shard_optimizer" : "master_weights");
  return model_->state();
}

LOCKSTEP_INLINE void DataParallel::restore(const State& state) {
  require_between_steps("restore");
  model_->restore(state);
  model_->buffers().note_start();
}

LOCKSTEP_INLINE void DataParallel::require_between_steps(std::string_view call) const {
  trainer_->state().require_no_failed_update();
  detail::require<UsageError>(trainer_->state().phase() != detail::Phase::in_pass,
                              "DataParallel: {} was called within step {}; end that step with reduce() "
                              "first, after skip_update() if it failed",
                              call, trainer_->state().info().number);
}

LOCKSTEP_INLINE void DataParallel::open_step(std::int64_t steps_done,
                                             std::optional<std::int64_t> micro_batches) {
  model_->isolate(detail::state_of(group_).data_parallels > 1);
  const auto own =
      micro_batches
          ? detail::StepChains(*micro_batches, options_.max_ranks).share(group_.rank(), group_.size())
          : detail::Range{0, detail::max_count};
  trainer_->begin_step({.number = steps_done + 1, .micro_batches = micro_batches, .own = own});
  trainer_->begin_pass();
  trainer_->next_micro_batch();
}

LOCKSTEP_INLINE void DataParallel::open_uncounted_step() {
  if (trainer_->state().phase() == detail::Phase::in_pass) return;
  trainer_->state().require_no_failed_update();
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
  trainer_->state().set_seed(std::nullopt);
  open_step(trainer_->state().info().number, std::nullopt);
}

LOCKSTEP_INLINE void DataParallel::backward(detail::Aggregation aggregation, const at::Tensor& loss,
                                            const Number& weight) {
  open_uncounted_step();
  const auto index = trainer_->micro_batch("backward");
  const auto own = trainer_->state().info().own;
  detail::require<UsageError>(
      index < own.end,
      "DataParallel: rank {} has {} of this step's micro-batches, but called backward once more; give "
      "begin_step their number over all ranks, and add the losses of one micro-batch{}",
      group_.rank(), own.size(), detail::max_ranks_hint(options_));
  try {
    const Autocast no_autocast(group_.device(), Precision::fp32);
    trainer_->backward(*model_, aggregation, loss, weight);
  } catch (...) {
    if (model_->has_counted(index)) trainer_->next_micro_batch();
    throw;
  }
  trainer_->next_micro_batch();
}

}  // namespace lockstep
