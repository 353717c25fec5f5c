#pragma once

#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/step/adamw_batch.hpp>
#include <lockstep/train/fused_adamw.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>
#include <torch/optim/adamw.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <memory>
#include <unordered_set>
#include <utility>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE FusedAdamW::FusedAdamW(const std::vector<torch::optim::OptimizerParamGroup>& groups,
                                       const torch::optim::AdamWOptions& defaults)
    : AdamW(std::vector<torch::optim::OptimizerParamGroup>{}, detail::validated_adamw(defaults)) {
  for (const auto& group : groups) add_param_group(group);
}

LOCKSTEP_INLINE FusedAdamW::FusedAdamW(std::vector<at::Tensor> parameters,
                                       const torch::optim::AdamWOptions& defaults)
    : FusedAdamW(std::vector{torch::optim::OptimizerParamGroup(std::move(parameters))}, defaults) {}

LOCKSTEP_INLINE void FusedAdamW::add_param_group(const torch::optim::OptimizerParamGroup& group) {
  const auto& options = detail::validated_adamw(as_adamw(group.has_options() ? group.options() : defaults()));
  std::unordered_set<const void*> elsewhere, here;
  for (const auto& other : param_groups_) {
    for (const auto& parameter : other.params()) elsewhere.insert(parameter.unsafeGetTensorImpl());
  }
  std::vector<at::Tensor> parameters;
  for (const auto& parameter : group.params()) {
    if (elsewhere.contains(parameter.unsafeGetTensorImpl())) {
      detail::fail("FusedAdamW: a parameter of shape {} in group {} is in an earlier group too; list it once",
                   parameter.sizes().vec(), param_groups_.size());
    }
    if (here.insert(parameter.unsafeGetTensorImpl()).second) parameters.push_back(parameter);
  }
  AdamW::add_param_group(std::move(parameters));
  param_groups_.back().set_options(std::make_unique<torch::optim::AdamWOptions>(options));
}

LOCKSTEP_INLINE at::Tensor FusedAdamW::step(LossClosure closure) {
  at::Tensor loss;
  if (closure) {
    const c10::AutoGradMode with_grad(true);
    loss = closure();
  }
  const c10::NoGradGuard no_grad;
  for (const auto& batch : batches()) batch.update();
  return loss;
}

LOCKSTEP_INLINE void FusedAdamW::load(torch::serialize::InputArchive& archive) {
  auto previous = std::exchange(state_, {});
  try {
    AdamW::load(archive);
  } catch (...) {
    state_ = std::move(previous);
    throw;
  }
}

LOCKSTEP_INLINE const torch::optim::AdamWOptions& FusedAdamW::as_adamw(
    const torch::optim::OptimizerOptions& options) {
  const auto* typed = dynamic_cast<const torch::optim::AdamWOptions*>(&options);
  if (typed == nullptr)
    detail::fail("FusedAdamW: a group has another optimizer's options; give AdamWOptions");
  return *typed;
}

LOCKSTEP_INLINE std::vector<detail::AdamWBatch> FusedAdamW::batches() {
  std::vector<detail::AdamWBatch> batches;
  for (const auto& group : param_groups_) {
    const auto& options = as_adamw(group.options());
    auto capacity = group.params().size();  // The group's first batch is usually its only one.
    for (const auto& parameter : group.params()) {
      if (!parameter.grad().defined()) continue;
      auto& slot = state_[parameter.unsafeGetTensorImpl()];
      if (!slot) slot = std::make_unique<torch::optim::AdamWParamState>();
      auto& state = static_cast<torch::optim::AdamWParamState&>(*slot);
      const auto found = std::ranges::find_if(
          batches, [&](const auto& batch) { return batch.accepts(options, parameter, state.step()); });
      auto& batch =
          found != batches.end() ? *found : batches.emplace_back(options, std::exchange(capacity, 1));
      batch.add(parameter, state);
    }
  }
  return batches;
}

LOCKSTEP_INLINE std::vector<torch::optim::OptimizerParamGroup> weight_decay_groups(
    const std::vector<at::Tensor>& parameters, const torch::optim::AdamWOptions& options) {
  std::vector<at::Tensor> decayed, spared;
  for (const auto& parameter : parameters) (parameter.dim() >= 2 ? decayed : spared).push_back(parameter);
  std::vector<torch::optim::OptimizerParamGroup> groups;
  const auto add = [&](const std::vector<at::Tensor>& members, double weight_decay) {
    if (members.empty()) return;
    auto own = std::make_unique<torch::optim::AdamWOptions>(options);
    own->weight_decay(weight_decay);
    groups.emplace_back(members, std::move(own));
  };
  add(decayed, options.weight_decay());
  add(spared, 0);
  return groups;
}

}  // namespace lockstep
