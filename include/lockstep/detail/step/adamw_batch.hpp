#pragma once

#include <lockstep/detail/base/require.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_fused_adamw.h>
#include <ATen/ops/empty_strided.h>
#include <ATen/ops/full.h>
#include <fmt/ranges.h>
#include <torch/optim/adamw.h>

#include <cmath>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace lockstep::detail {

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

}  // namespace lockstep::detail
