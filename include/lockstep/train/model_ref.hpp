#pragma once

#include <lockstep/detail/base/require.hpp>

#include <torch/nn/module.h>

#include <concepts>
#include <memory>

namespace lockstep {

/// A module however it is held: by value, in a `TORCH_MODULE` holder or in a shared pointer. Does not own it.
class ModelRef {
 public:
  ModelRef(torch::nn::Module& module) : module_(&module) {}
  template <std::derived_from<torch::nn::Module> Module>
  ModelRef(const torch::nn::ModuleHolder<Module>& holder)
      : ModelRef(holder.is_empty() ? nullptr : holder.ptr()) {}
  template <std::derived_from<torch::nn::Module> Module>
  ModelRef(const std::shared_ptr<Module>& pointer) : module_(pointer.get()) {
    detail::require(module_ != nullptr, "ModelRef: the module is empty; construct it first");
  }

  torch::nn::Module& operator*() const { return *module_; }
  torch::nn::Module* operator->() const { return module_; }

 private:
  torch::nn::Module* module_;
};

}  // namespace lockstep
