#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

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

  /// Does what `loss.backward(seed)` does, to the bit, but without autograd's engine. False, with nothing
  /// done, if `loss` has another node, or hooks or earlier gradients need the engine.
  static bool try_backward(const at::Tensor& loss, const at::Tensor& seed) {
    auto* node = dynamic_cast<KnownGradients*>(loss.grad_fn().get());
    if (node == nullptr || !node->tensor_pre_hooks().empty() || !node->retains_grad_hooks().empty() ||
        !std::ranges::all_of(node->parameters_, is_plain))
      return false;
    const at::NoGradGuard no_grad;
    auto gradients = node->apply({seed});
    for (std::size_t index = 0; index < gradients.size(); ++index) {
      const auto& parameter = node->parameters_[index];
      parameter.mutable_grad() = std::move(gradients[index]);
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

  torch::autograd::variable_list apply(torch::autograd::variable_list&& seeds) override {
    require<UsageError>(!gradients_.empty(), "CompiledModel: {}", why_none_);
    require<UsageError>(
        !at::GradMode::is_enabled(),
        "CompiledModel: its gradients cannot be differentiated; put that term in the Python loss");
    auto gradients = std::exchange(gradients_, {});
    const auto& seed = seeds[0];
    if (!seed.defined()) return torch::autograd::variable_list(gradients.size());
    if (seed.is_cpu() && seed.item<double>() == 1) return gradients;
    // Two outputs of a graph may share their memory.
    for (auto& gradient : gradients) {
      if (gradient.storage().use_count() > 1 || gradient.use_count() > 1) gradient = gradient.clone();
    }
    at::_foreach_mul_(gradients, seed);
    return gradients;
  }

  std::vector<at::Tensor> parameters_;
  std::vector<at::Tensor> gradients_;
  const char* why_none_;
};

}  // namespace lockstep::detail
