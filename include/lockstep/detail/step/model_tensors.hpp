#pragma once

#include <lockstep/detail/base/crc32c.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/train/optimizers.hpp>

#include <ATen/core/Tensor.h>
#include <fmt/ranges.h>
#include <torch/nn/module.h>
#include <torch/optim/lbfgs.h>

#include <algorithm>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_set>
#include <utility>
#include <vector>

namespace lockstep::detail {

struct NamedTensor {
  std::string name;
  at::Tensor tensor;
};

/// Drops absent tensors (the bias of a layer that has none), and keeps a tied one under its first name.
inline std::vector<NamedTensor> distinct(const torch::OrderedDict<std::string, at::Tensor>& tensors) {
  std::vector<NamedTensor> kept;
  std::unordered_set<const c10::TensorImpl*> seen;
  for (const auto& item : tensors) {
    if (item->defined() && seen.insert(item->unsafeGetTensorImpl()).second)
      kept.push_back({item.key(), *item});
  }
  return kept;
}

/// Parameters, then buffers, in the order of their registration.
inline std::vector<NamedTensor> unique_weights(const torch::nn::Module& model) {
  auto weights = distinct(model.named_parameters());
  for (auto& buffer : distinct(model.named_buffers())) weights.push_back(std::move(buffer));
  return weights;
}

inline std::uint32_t checksum_of(const at::Tensor& tensor) {
  const auto values = tensor.detach().cpu().contiguous();
  return crc32c(values.const_data_ptr(), values.nbytes());
}

inline bool has_gradient(const torch::optim::Optimizer* optimizer) {
  return std::ranges::any_of(optimizer->param_groups(), [](const auto& group) {
    return std::ranges::any_of(group.params(), [](const at::Tensor& parameter) {
      return parameter.defined() && parameter.grad().defined();
    });
  });
}

/// Refuses optimizers that a run cannot step on this model.
inline void require_usable_optimizers(std::string_view name, const std::vector<NamedTensor>& parameters,
                                      const Optimizers& optimizers) {
  std::unordered_set<const c10::TensorImpl*> own;
  for (const auto& parameter : parameters) own.insert(parameter.tensor.unsafeGetTensorImpl());
  for (auto* optimizer : optimizers) {
    require(
        dynamic_cast<torch::optim::LBFGS*>(optimizer) == nullptr,
        "{}: LBFGS needs a closure that recomputes the loss, which Run cannot give; use another optimizer",
        name);
    for (const auto& group : optimizer->param_groups()) {
      for (const auto& parameter : group.params()) {
        if (!parameter.defined() || own.contains(parameter.unsafeGetTensorImpl())) continue;
        fail(
            "{}: the optimizer holds a parameter of shape {} that is not the model's, so it would not be "
            "reduced or saved; register it in the model",
            name, parameter.sizes().vec());
      }
    }
  }
}

}  // namespace lockstep::detail
