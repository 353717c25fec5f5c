#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/state.hpp>
#include <lockstep/model/detail/state_visitor.hpp>
#include <lockstep/model/saveable.hpp>

#include <torch/nn/module.h>
#include <torch/optim/optimizer.h>

#include <concepts>
#include <memory>
#include <string>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

/// How a model's buffers are treated. By default each micro-batch starts from the step's buffers, and an
/// update keeps what micro-batch 0 made of them. A name is a buffer's whole name, or its end after a dot.
struct BufferOptions {
  /// Forward never changes these, so they are neither copied nor sent.
  std::vector<std::string> constant{};
  /// Forward adds to these, and an update keeps the additions of all micro-batches.
  std::vector<std::string> summed{};
};

/// A module however it is held: by value, in a `TORCH_MODULE` holder or in a shared pointer. In the last two
/// cases it shares the module, and so keeps it alive.
class ModelRef {
 public:
  ModelRef(torch::nn::Module& module) : module_(&module) {
    if (auto shared = module.weak_from_this().lock()) share_ = std::make_shared<Share>(std::move(shared));
  }

  template <std::derived_from<torch::nn::Module> Module>
    requires Stateful<Module>
  ModelRef(Module& module) : ModelRef(static_cast<torch::nn::Module&>(module)) {
    remember_state(module);
  }

  template <std::derived_from<torch::nn::Module> Module>
  ModelRef(const torch::nn::ModuleHolder<Module>& holder)
      : ModelRef(holder.is_empty() ? nullptr : holder.ptr()) {}

  template <std::derived_from<torch::nn::Module> Module>
  ModelRef(const std::shared_ptr<Module>& pointer)
      : module_(pointer.get()), share_(std::make_shared<Share>(pointer)) {
    detail::require(module_ != nullptr, "ModelRef: the module is empty; construct it first");
    if constexpr (Stateful<Module>) remember_state(*pointer);
  }

  /// Adds options for the model's buffers.
  ModelRef(ModelRef model, BufferOptions buffers) : ModelRef(std::move(model)) {
    buffers_ = std::move(buffers);
  }

  torch::nn::Module& operator*() const { return *module_; }
  torch::nn::Module* operator->() const { return module_; }

  const BufferOptions& buffer_options() const { return buffers_; }

 private:
  /// Has no object unless the module has state() and restore().
  friend const detail::StateAccess& own_state_of(const ModelRef& model) { return model.state_; }
  friend bool is_abandoned(const ModelRef& model) { return model.share_ && model.share_->use_count() == 1; }

  /// All copies of a ModelRef hold one Share, so that its count shows whether the program still holds the
  /// module.
  using Share = std::shared_ptr<torch::nn::Module>;

  template <Stateful Module>
  void remember_state(Module& module) {
    if constexpr (Saveable<std::remove_cvref_t<decltype(std::as_const(module).state())>>)
      state_ = detail::module_state_access(module);
  }

  torch::nn::Module* module_;
  std::shared_ptr<Share> share_;
  BufferOptions buffers_;
  detail::StateAccess state_;
};

}  // namespace lockstep
