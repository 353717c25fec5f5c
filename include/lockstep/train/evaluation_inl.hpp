#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/plan/detail/step_rule.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/detail/control.hpp>
#include <lockstep/train/detail/pass_results.hpp>
#include <lockstep/train/detail/starting_buffers.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/evaluation.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <c10/util/FunctionRef.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Puts models in evaluation mode with gradients off, and afterwards puts back everything that training
/// depends on: each submodule's own mode, the buffers and the default generators.
class EvaluationScope {
 public:
  EvaluationScope(const Group& group, const std::vector<ModelRef>& models, Precision precision)
      : generators_(generator_state(group.device())), autocast_(group.device(), precision) {
    for (const auto& model : models) {
      modes_.emplace_back(&*model, model->is_training());
      for (const auto& part : model->modules(false)) modes_.emplace_back(part.get(), part->is_training());
      buffers_.emplace_back(model, group.device(), /*check_values=*/false).note();
    }
    for (const auto& model : models) model->eval();
  }
  EvaluationScope(const EvaluationScope&) = delete;
  EvaluationScope& operator=(const EvaluationScope&) = delete;
  ~EvaluationScope() {
    // Parents come first, so a child's own mode overrides its parent's.
    for (const auto& [module, training] : modes_) module->train(training);
    ignoring_device_errors([&] {
      for (auto& buffers : buffers_) buffers.put_back();
      restore_generator_state(generators_);
    });
  }

  void end_batch() {
    for (auto& buffers : buffers_) {
      buffers.require_sound_forward();
      buffers.put_back();
    }
  }

 private:
  GeneratorState generators_;
  std::vector<StartingBuffers> buffers_;
  std::vector<std::pair<torch::nn::Module*, bool>> modes_;
  at::NoGradGuard no_grad_;
  Autocast autocast_;
};

LOCKSTEP_INLINE EvaluationPass::EvaluationPass(Group group, std::vector<ModelRef> models,
                                               const EvaluationOptions& options, PrepareModels prepare)
    : group_(std::move(group)),
      models_(std::move(models)),
      options_(options),
      prepare_(std::move(prepare)),
      rows_(std::make_unique<GatheredRows>()) {
  require(options.micro_batch.value_or(0) > 0, "Evaluation: micro_batch is {}; give 1 or more",
          options.micro_batch.value_or(0));
  require(options.max_batches.value_or(1) > 0,
          "Evaluation: max_batches is {}; give 1 or more, or leave it out", options.max_batches.value_or(1));
}

LOCKSTEP_INLINE EvaluationPass::~EvaluationPass() = default;

LOCKSTEP_INLINE ReadOptions EvaluationPass::batch_options() const {
  ReadOptions options(BatchOptions{.seed = options_.seed.value_or(0),
                                   .batch = *options_.micro_batch * group_.size(),
                                   .micro_batch = options_.micro_batch,
                                   .loader = {.workers = options_.workers, .shuffle = false}});

  options.tells_epochs = false;
  return options;
}

LOCKSTEP_INLINE void EvaluationPass::begin() {
  require<UsageError>(!std::exchange(begun_, true),
                      "Evaluation: it was iterated before; make a new one for another pass");
  if (prepare_) prepared_ = prepare_();
  scope_ = std::make_unique<EvaluationScope>(group_, models_, options_.precision.value_or(Precision::fp32));
}

LOCKSTEP_INLINE bool EvaluationPass::next_batch(Feed& feed) {
  feed.unload();
  if (std::exchange(batch_, std::nullopt)) scope_->end_batch();
  while (!round_ || taken_ >= wanted_) {
    if (!next_round(feed)) return false;
  }
  feed.load(taken_);
  batch_ = first_batch_ + round_->own.begin + taken_++;
  rekey_default_generators(derive_seed(options_.seed.value_or(0), Purpose::evaluation, *batch_),
                           group_.device());
  return true;
}

LOCKSTEP_INLINE void EvaluationPass::leave() noexcept {
  batch_.reset();
  scope_.reset();
  prepared_.reset();
}

LOCKSTEP_INLINE std::vector<std::int64_t> EvaluationPass::indices(Feed& feed) const {
  require<UsageError>(batch_.has_value(), "Evaluation: indices belongs inside the loop over its batches");
  return feed.indices(taken_ - 1);
}

LOCKSTEP_INLINE void EvaluationPass::add_metric(std::string_view name, Aggregation aggregation,
                                                const Number& value, const Number& weight) {
  require_weight(weight.value());
  metrics_.push_back({metric_name(name), {current_batch(), aggregation, value, weight}});
}

LOCKSTEP_INLINE void EvaluationPass::gather(std::string_view name, const at::Tensor& rows) {
  rows_->add(name, current_batch(), rows);
}

LOCKSTEP_INLINE EvaluationResult EvaluationPass::finish() {
  require<UsageError>(std::exchange(complete_, false),
                      "Evaluation: finish() comes once, after a whole loop over the batches; to "
                      "evaluate part of the data, set max_batches");
  const ActivityScope activity(group_, "evaluation");
  ControlCollective control(group_, ControlCollective::Via::host);
  control.start({.metrics = std::move(metrics_)});
  return {.samples = group_.all_reduce(samples_),
          .metrics = metrics_of(control.finish().metrics),
          .rows = rows_->join(group_)};
}

LOCKSTEP_INLINE std::int64_t EvaluationPass::current_batch() const {
  require<UsageError>(batch_.has_value(), "Evaluation: add and gather inside the loop over its batches");
  return *batch_;
}

LOCKSTEP_INLINE bool EvaluationPass::next_round(Feed& feed) {
  const auto limit = options_.max_batches.value_or(max_count);
  if (round_) first_batch_ += round_->micro_batches;
  const bool ended = round_ && (round_->plan.after.epoch > 0 || evaluated_ >= limit);
  round_ = ended ? std::nullopt : feed.next();
  complete_ = !round_ || round_->plan.before.epoch > 0;
  if (complete_) return false;

  const auto micro_batch = *options_.micro_batch;
  wanted_ = steps_in(options_.drop_last ? Tail::drop : Tail::shorten, micro_batch, round_->local_samples);
  if (options_.max_batches) {
    // Ranks that read on their own may run out in any order.
    const bool full = round_->plan.size == micro_batch * group_.size();
    const auto by_rank = full ? std::vector<std::int64_t>(group_.size(), 1) : group_.all_gather(wanted_);
    const auto before = std::accumulate(by_rank.begin(), by_rank.begin() + group_.rank(), evaluated_);
    wanted_ = std::clamp<std::int64_t>(limit - before, 0, wanted_);
    evaluated_ = std::accumulate(by_rank.begin(), by_rank.end(), evaluated_);
  }
  samples_ += std::min(round_->local_samples, wanted_ * micro_batch);
  taken_ = 0;
  return true;
}

}  // namespace lockstep::detail
