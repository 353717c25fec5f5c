#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/train/fused_adamw.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full.h>
#include <c10/core/GradMode.h>
#include <fmt/ranges.h>
#include <torch/optim/adamw.h>
#include <torch/optim/optimizer.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <unordered_set>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

inline const torch::optim::AdamWOptions& validated_adamw(const torch::optim::AdamWOptions& options) {
  for (const auto& [name, value] : {std::pair{"lr", options.lr()}, std::pair{"eps", options.eps()},
                                    std::pair{"weight_decay", options.weight_decay()}}) {
    require(value >= 0 && std::isfinite(value), "FusedAdamW: {} is {}; give a finite number, 0 or more", name,
            value);
  }
  for (const double beta : {std::get<0>(options.betas()), std::get<1>(options.betas())}) {
    require(beta >= 0 && beta < 1, "FusedAdamW: one of the betas is {}; give 0 or more, and under 1", beta);
  }
  return options;
}

/// The fused kernel walks raw memory, and silently misreads a tensor that is laid out unlike its parameter.
/// Replaces `tensor` with a copy if it is, and with zeros if it is undefined.
inline void lay_out_like(const at::Tensor& parameter, at::Tensor& tensor, const char* what) {
  if (tensor.defined()) {
    if (tensor.sizes() != parameter.sizes()) {
      fail("FusedAdamW: a parameter of shape {} has {} of shape {}; was the state saved from another model?",
           parameter.sizes().vec(), what, tensor.sizes().vec());
    }
    if (tensor.layout() != at::kStrided) tensor = tensor.to_dense();
    if (tensor.strides() == parameter.strides() && tensor.dtype() == parameter.dtype() &&
        tensor.device() == parameter.device()) {
      return;
    }
  }
  const auto fresh = at::empty_strided(parameter.sizes(), parameter.strides(), parameter.options());
  tensor = tensor.defined() ? fresh.copy_(tensor) : fresh.zero_();
}

/// Parameters that one call of the kernel updates. They have the same options, type, device and step count,
/// so a single tensor holds the count for all of them.
class AdamWBatch {
 public:
  AdamWBatch(const torch::optim::AdamWOptions& options, std::size_t capacity) : options_(&options) {
    states_.reserve(capacity);
    for (auto* list : {&parameters_, &gradients_, &means_, &squares_}) list->reserve(capacity);
  }

  bool accepts(const torch::optim::AdamWOptions& options, const at::Tensor& parameter,
               std::int64_t steps) const {
    return &options == options_ && steps == states_[0]->step() &&
           parameter.dtype() == parameters_[0].dtype() && parameter.device() == parameters_[0].device();
  }

  void add(const at::Tensor& parameter, torch::optim::AdamWParamState& state) {
    if (!parameter.is_floating_point() || !parameter.is_non_overlapping_and_dense()) {
      fail(
          "FusedAdamW: a {} parameter of shape {} is complex, sparse or a view with gaps; use "
          "torch::optim::AdamW for it",
          c10::toString(parameter.scalar_type()), parameter.sizes().vec());
    }
    states_.push_back(&state);
    parameters_.push_back(parameter);
    lay_out_like(parameter, gradients_.emplace_back(parameter.grad()), "a gradient");
    const auto add_moment = [&](std::vector<at::Tensor>& list, at::Tensor& moment) {
      lay_out_like(parameter, moment, "a moment");
      list.push_back(moment);
    };
    add_moment(means_, state.exp_avg());
    add_moment(squares_, state.exp_avg_sq());
    if (options_->amsgrad()) add_moment(largest_squares_, state.max_exp_avg_sq());
  }

  void update() const {
    const auto step = states_[0]->step() + 1;
    const std::vector steps(states_.size(), at::full({}, step, parameters_[0].options().dtype(at::kFloat)));
    const auto [beta1, beta2] = options_->betas();
    at::_fused_adamw_(parameters_, gradients_, means_, squares_, largest_squares_, steps, options_->lr(),
                      beta1, beta2, options_->weight_decay(), options_->eps(), options_->amsgrad(),
                      /*maximize=*/false);
    for (auto* state : states_) state->step(step);
  }

 private:
  const torch::optim::AdamWOptions* options_;
  std::vector<torch::optim::AdamWParamState*> states_;
  std::vector<at::Tensor> parameters_, gradients_, means_, squares_, largest_squares_;
};

}  // namespace detail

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
