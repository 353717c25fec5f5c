#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/train/detail/reducer.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_mul.h>
#include <c10/core/GradMode.h>
#include <torch/csrc/autograd/function.h>
#include <torch/csrc/autograd/variable.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The autograd node of a loss whose gradients were computed along with it.
class KnownGradients : public torch::autograd::Node {
 public:
  KnownGradients(std::vector<at::Tensor> parameters, std::vector<at::Tensor> gradients, const char* why_none)
      : Node(torch::autograd::collect_next_edges(parameters)),
        parameters_(std::move(parameters)),
        gradients_(std::move(gradients)),
        why_none_(why_none) {}

  /// Makes `loss` depend on `parameters`. With no `gradients`, its backward throws `why_none`.
  template <class Self = KnownGradients>
  static void attach(at::Tensor& loss, std::vector<at::Tensor> parameters, std::vector<at::Tensor> gradients,
                     const char* why_none) {
    // Older versions of LibTorch hold nodes by shared pointers.
    decltype(torch::autograd::Edge::function) node;
    if constexpr (std::derived_from<Self, c10::intrusive_ptr_target>) {
      node = c10::make_intrusive<Self>(std::move(parameters), std::move(gradients), why_none);
    } else {
      node = std::make_shared<Self>(std::move(parameters), std::move(gradients), why_none);
    }
    torch::autograd::create_gradient_edge(loss, std::move(node));
  }

  /// Within `reducer.add`, does what `loss.backward(seed)` does, to the bit, but without autograd's engine.
  /// False, with nothing done, if `loss` has another node, or hooks or earlier gradients need the engine.
  static bool try_backward(const at::Tensor& loss, const at::Tensor& seed, Reducer& reducer) {
    auto* node = dynamic_cast<KnownGradients*>(loss.grad_fn().get());
    if (node == nullptr || !node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty() ||
        !std::ranges::all_of(node->parameters_, is_plain))
      return false;
    const at::NoGradGuard no_grad;
    auto gradients = node->take_gradients();
    const bool is_scaled = !is_one(seed);
    // The reducer's buckets begin with the last parameters.
    std::vector<at::Tensor> others, their_gradients;
    for (auto index = gradients.size(); index-- > 0;) {
      auto gradient = std::move(gradients[index]);
      if (is_scaled && reducer.try_take_scaled(node->parameters_[index], gradient, seed)) continue;
      others.push_back(node->parameters_[index]);
      their_gradients.push_back(std::move(gradient));
    }
    scale(their_gradients, seed);
    for (std::size_t index = 0; index < others.size(); ++index) {
      const auto& parameter = others[index];
      parameter.mutable_grad() = std::move(their_gradients[index]);
      if (const auto& hook = torch::autograd::impl::post_acc_grad_hooks(parameter)) (*hook)(parameter);
    }
    return true;
  }

  std::string name() const override { return "CompiledModelBackward"; }

 private:
  static bool is_plain(const at::Tensor& parameter) {
    return parameter.requires_grad() && !parameter.grad().defined() &&
           torch::autograd::impl::hooks(parameter).empty();
  }

  static bool is_one(const at::Tensor& seed) { return seed.is_cpu() && seed.item<double>() == 1; }

  static void scale(std::vector<at::Tensor>& gradients, const at::Tensor& seed) {
    if (gradients.empty() || is_one(seed)) return;
    // Two outputs of a graph may share their memory.
    for (auto& gradient : gradients) {
      if (gradient.storage().use_count() > 1 || gradient.use_count() > 1) gradient = gradient.clone();
    }
    at::_foreach_mul_(gradients, seed);
  }

  std::vector<at::Tensor> take_gradients() {
    require<UsageError>(!gradients_.empty(), "CompiledModel: {}", why_none_);
    require<UsageError>(
        !at::GradMode::is_enabled(),
        "CompiledModel: its gradients cannot be differentiated; put that term in the Python loss");
    return std::exchange(gradients_, {});
  }

  torch::autograd::variable_list apply(torch::autograd::variable_list&& seeds) override {
    auto gradients = take_gradients();
    if (!seeds[0].defined()) return torch::autograd::variable_list(gradients.size());
    scale(gradients, seeds[0]);
    return gradients;
  }

  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> gradients_;
  const char* why_none_;
};

}  // namespace lockstep::detail
