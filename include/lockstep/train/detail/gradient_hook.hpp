#pragma once

#include <ATen/core/Tensor.h>
#include <torch/csrc/autograd/function_hook.h>
#include <torch/csrc/autograd/variable.h>

#include <functional>
#include <memory>
#include <utility>

namespace lockstep::detail {

/// Calls a function whenever a parameter's gradient is complete, for as long as it lives. A parameter has
/// room for one such hook, so one that was there before is called first, and is put back at the end.
class GradientHook {
 public:
  GradientHook(at::Tensor parameter, std::function<void()> call)
      : parameter_(std::move(parameter)), call_(std::make_shared<std::function<void()>>(std::move(call))) {
    auto link = std::make_unique<Link>();
    link->call = call_;
    link->earlier = std::move(torch::autograd::impl::post_acc_grad_hooks(parameter_));
    torch::autograd::impl::set_post_acc_grad_hooks(parameter_, std::move(link));
  }

  GradientHook(const GradientHook&) = delete;
  GradientHook& operator=(const GradientHook&) = delete;

  ~GradientHook() {
    *call_ = nullptr;  // A later hook may hold on to this one.
    auto& installed = torch::autograd::impl::post_acc_grad_hooks(parameter_);
    auto* link = dynamic_cast<Link*>(installed.get());
    if (link != nullptr && link->call == call_) installed = std::move(link->earlier);
  }

  /// True if `parameter` has a hook that is not one of these alone.
  static bool has_other(const at::Tensor& parameter) {
    const auto* installed = torch::autograd::impl::post_acc_grad_hooks(parameter).get();
    const auto* link = dynamic_cast<const Link*>(installed);
    return link == nullptr ? installed != nullptr : link->earlier != nullptr;
  }

 private:
  struct Link : torch::autograd::PostAccumulateGradHook {
    void operator()(const at::Tensor& parameter) override {
      if (earlier) (*earlier)(parameter);
      if (*call) (*call)();
    }

    std::unique_ptr<torch::autograd::PostAccumulateGradHook> earlier;
    std::shared_ptr<std::function<void()>> call;
  };

  at::Tensor parameter_;
  std::shared_ptr<std::function<void()>> call_;
};

}  // namespace lockstep::detail
