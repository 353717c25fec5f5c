#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>

#include <c10/util/FunctionRef.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <memory>
#include <utility>

namespace lockstep::detail {

/// Leaves each backward pass to the base engine: only the first engine that runs in a process gets threads
/// for its devices. The parameters of `execute` differ between LibTorch's versions, so they are deduced.
template <class Execute>
struct ForwardingEngine;

template <class... Parameters>
struct ForwardingEngine<torch::autograd::variable_list (torch::autograd::Engine::*)(Parameters...)>
    : torch::autograd::Engine {
  torch::autograd::variable_list execute(Parameters... arguments) override {
    return get_base_engine().execute(arguments...);
  }
};

/// While it lives, each tensor that autograd saves on this thread goes to hooks from `make`. LibTorch asks
/// its default engine for such hooks, and only Python's has any, so this installs one that differs in nothing
/// else.
class SavingHooks {
 public:
  using Hooks = std::unique_ptr<torch::autograd::SavedVariableHooks>;

  explicit SavingHooks(c10::function_ref<Hooks()> make) : make_(make) {
    using torch::autograd::Engine;
    if (&Engine::get_default_engine() == &Engine::get_base_engine())
      torch::autograd::set_default_engine_stub(engine);
    require<UsageError>(&Engine::get_default_engine() == &engine(),
                        "recompute: this process has another autograd engine, as with Python in it; use "
                        "torch.utils.checkpoint there");
    outer_ = std::exchange(current, this);
  }
  SavingHooks(const SavingHooks&) = delete;
  SavingHooks& operator=(const SavingHooks&) = delete;
  ~SavingHooks() { current = outer_; }

 private:
  struct HookedEngine : ForwardingEngine<decltype(&torch::autograd::Engine::execute)> {
    Hooks get_default_saved_variable_hooks() override {
      return current != nullptr ? current->make_() : nullptr;
    }
  };

  static torch::autograd::Engine& engine() {
    static HookedEngine hooked;
    return hooked;
  }

  static inline thread_local const SavingHooks* current = nullptr;
  c10::function_ref<Hooks()> make_;
  const SavingHooks* outer_ = nullptr;
};

}  // namespace lockstep::detail
