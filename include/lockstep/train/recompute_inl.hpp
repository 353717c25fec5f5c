#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/train/detail/buffer_kinds.hpp>
#include <lockstep/train/recompute.hpp>

#include <ATen/ThreadLocalState.h>
#include <ATen/autocast_mode.h>
#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>
#include <torch/csrc/autograd/engine.h>
#include <torch/csrc/autograd/saved_variable_hooks.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <mutex>
#include <unordered_set>
#include <utility>
#include <vector>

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

/// A few values of each output of a call, by which to know that it was repeated.
class OutputSample {
 public:
  /// Comparing makes the host wait for a device, so there it gets rare after the first calls.
  void take(const Outputs& outputs) {
    static std::atomic<std::uint64_t> calls = 0;
    const auto call = ++calls;
    for (const auto& output : outputs)
      values_.push_back(output.defined() && (output.is_cpu() || call < 256 || std::has_single_bit(call))
                            ? sample_of(output)
                            : at::Tensor());
  }

  /// Kernels need not repeat their last bits.
  void require_same(const Outputs& outputs) const {
    for (std::size_t index = 0; index < std::min(values_.size(), outputs.size()); ++index) {
      const auto& first = values_[index];
      if (!first.defined()) continue;
      const auto second = sample_of(outputs[index]);
      const double tolerance = outputs[index].element_size() < 4 ? 2e-2 : 1e-4;
      require<UsageError>(
          second.sizes() == first.sizes() &&
              !((second - first).norm() > tolerance * first.norm()).item<bool>(),
          "recompute: the second call gave another output, so the gradients would be wrong; draw only from "
          "the default generators, and give the function all else that changes as inputs");
    }
  }

 private:
  static at::Tensor sample_of(const at::Tensor& output) {
    if (!output.is_floating_point() || output.layout() != at::kStrided) return {};
    const auto flat = output.detach().reshape(-1);
    return flat.slice(0, 0, flat.numel(), (flat.numel() / 1024) | 1).to(at::kFloat, false, /*copy=*/true);
  }

  Outputs values_;
};

/// The tensors that one call saved for backward, and all that it takes to make them again. The graph is that
/// of the first call, so gradients are added in the same order as without.
class Recomputation {
 public:
  Recomputation(const ModelRef& block, std::vector<at::Tensor> inputs, std::function<Outputs()> again)
      : again_(std::move(again)) {
    for (const auto& buffer : BufferKinds(block).changing)
      buffers_.emplace_back(buffer.tensor, buffer.tensor.detach().clone());
    for (auto& parameter : block->parameters()) inputs.push_back(std::move(parameter));
    std::unordered_set<c10::Device> devices{c10::kCPU};
    for (const auto& input : inputs) {
      inputs_.emplace_back(input.detach(), version_of(input));
      devices.insert(input.device());
    }
    for (const auto& device : devices)
      generators_.emplace_back(default_generator(device), default_generator(device).get_state());
  }

  OutputSample outputs;

  void require_same_inputs() const {
    for (const auto& [input, version] : inputs_) {
      require<UsageError>(version_of(input) == version,
                          "recompute: an input or a parameter was changed in place, so the call cannot be "
                          "repeated; give it a clone");
    }
  }

  /// Hooks for the next tensor of the first call.
  static SavingHooks::Hooks drop_next(const std::shared_ptr<Recomputation>& self) {
    self->saved_.emplace_back();
    return std::make_unique<Dropped>(self, self->saved_.size() - 1);
  }

 private:
  struct Saved {
    std::vector<std::int64_t> shape{};
    at::Tensor tensor{};
    std::int64_t version = 0;
    bool is_wanted = true;
  };

  struct Dropped : torch::autograd::SavedVariableHooks {
    Dropped(std::shared_ptr<Recomputation> whole, std::size_t number)
        : owner(std::move(whole)), index(number) {}
    ~Dropped() override { owner->saved_[index] = {.is_wanted = false}; }
    void call_pack_hook(const at::Tensor& tensor) override {
      owner->saved_[index].shape = tensor.sizes().vec();
    }
    at::Tensor call_unpack_hook() override { return owner->take(index); }

    std::shared_ptr<Recomputation> owner;
    std::size_t index;
  };

  struct Kept : torch::autograd::SavedVariableHooks {
    explicit Kept(Saved* where) : saved(where) {}
    void call_pack_hook(const at::Tensor& tensor) override {
      kept = tensor.detach();
      if (saved == nullptr || !saved->is_wanted) return;
      saved->tensor = kept;
      saved->version = version_of(kept);
    }
    /// For a backward within the function.
    at::Tensor call_unpack_hook() override { return kept; }

    Saved* saved;
    at::Tensor kept;
  };

  at::Tensor take(std::size_t index) {
    const std::scoped_lock lock(mutex_);
    if (!saved_[index].tensor.defined()) run_again();
    auto tensor = std::exchange(saved_[index].tensor, {});
    require<UsageError>(tensor.sizes() == saved_[index].shape && version_of(tensor) == saved_[index].version,
                        "recompute: a tensor that backward needs has another shape in the second call, or "
                        "was changed in place; make both calls alike");
    return tensor;
  }

  void run_again() {
    require_same_inputs();
    const at::ThreadLocalStateGuard as_at_first(thread_state_);
    std::vector<at::Tensor> buffers_now, generators_now;
    const bool cache = at::autocast::is_autocast_cache_enabled();
    const auto put_back = c10::make_scope_exit([&] {
      for (std::size_t index = 0; index < buffers_now.size(); ++index)
        buffers_[index].first.set_data(buffers_now[index]);
      for (std::size_t index = 0; index < generators_now.size(); ++index)
        generators_[index].first.set_state(generators_now[index]);
      at::autocast::set_autocast_cache_enabled(cache);
    });
    at::autocast::set_autocast_cache_enabled(false);
    for (const auto& [buffer, at_first] : buffers_) {
      buffers_now.push_back(buffer.variable_data());
      buffer.set_data(at_first.clone());
    }
    for (auto& [generator, at_first] : generators_) {
      generators_now.push_back(generator.get_state());
      generator.set_state(at_first);
    }
    std::size_t count = 0;
    const auto keep_next = [&] {
      return std::make_unique<Kept>(count++ < saved_.size() ? &saved_[count - 1] : nullptr);
    };
    const SavingHooks hooks(keep_next);
    const auto second = again_();
    require<UsageError>(count == saved_.size(),
                        "recompute: the first call saved {} tensors and the second {}; make both take the "
                        "same path, in the same mode",
                        saved_.size(), count);
    outputs.require_same(second);
  }

  std::function<Outputs()> again_;
  at::ThreadLocalState thread_state_;
  std::vector<std::pair<at::Tensor, std::int64_t>> inputs_;  ///< With their versions.
  // With their states before the first call.
  std::vector<std::pair<at::Tensor, at::Tensor>> buffers_;
  std::vector<std::pair<at::Generator, at::Tensor>> generators_;
  std::vector<Saved> saved_;
  std::mutex mutex_;
};

LOCKSTEP_INLINE void run_without_saving(const ModelRef& block, std::vector<at::Tensor> inputs,
                                        std::function<Outputs()> again,
                                        c10::function_ref<Outputs()> forward) {
  const auto recomputation = std::make_shared<Recomputation>(block, std::move(inputs), std::move(again));
  const auto drop_next = [&] { return Recomputation::drop_next(recomputation); };
  const SavingHooks hooks(drop_next);
  recomputation->outputs.take(forward());
  recomputation->require_same_inputs();
}

}  // namespace lockstep::detail
