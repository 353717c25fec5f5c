// Opt-in: not part of lockstep.hpp.
#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/python/detail/script_state.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/core/ivalue.h>
#include <c10/core/Device.h>
#include <torch/csrc/jit/api/module.h>
#include <torch/csrc/jit/runtime/graph_executor.h>
#include <torch/csrc/jit/serialization/import.h>

#include <concepts>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// A TorchScript module as a `torch::nn::Module`. It runs without the graph executor's optimisations, which
/// begin after some calls and change bits, and so would make results depend on the layout.
class ScriptModel : public detail::MirrorModule {
 public:
  /// Shares the weights of `module`, and starts in training mode.
  explicit ScriptModel(const torch::jit::Module& module)
      // A clone has none of the optimised plans that earlier calls may have left.
      : MirrorModule("ScriptModel"), module_(module.clone(/*inplace=*/true)), state_(module_) {
    std::map<const void*, std::string> first_names;
    const auto is_first = [&](const torch::jit::NameTensor& weight) {
      const auto [first, is_new] = first_names.emplace(weight.value.unsafeGetTensorImpl(), weight.name);
      if (!is_new) notes().aliases[weight.name] = first->second;
      return is_new;
    };
    for (const auto& parameter : module_.named_parameters()) {
      if (is_first(parameter))
        mirror_parameter(parameter.name, parameter.value, parameter.value.requires_grad());
    }
    for (const auto& buffer : module_.named_buffers()) {
      if (is_first(buffer)) mirror_buffer(buffer.name, buffer.value);
    }
    for (const auto& part : module_.named_modules()) scripted_parts_.emplace_back(part.name, part.value);
  }

  /// Loads a file that `torch.jit.save` wrote.
  explicit ScriptModel(const std::filesystem::path& path, c10::Device device = c10::kCPU)
      : ScriptModel(load_script(path, device)) {}

  template <std::convertible_to<c10::IValue>... Inputs>
  c10::IValue forward(Inputs&&... inputs) {
    return run_method("forward", std::forward<Inputs>(inputs)...);
  }

  template <std::convertible_to<c10::IValue>... Inputs>
  c10::IValue run_method(const std::string& name, Inputs&&... inputs) {
    return call(name, {c10::IValue(std::forward<Inputs>(inputs))...});
  }

 private:
  static torch::jit::Module load_script(const std::filesystem::path& path, c10::Device device) {
    const detail::File readable(path);
    try {
      return torch::jit::load(path.string(), device);
    } catch (const c10::Error& error) {
      detail::fail<FileError>(
          "ScriptModel: {} is no TorchScript module; write it with torch.jit.save. LibTorch says: {}",
          path.string(), detail::message_of(error));
    }
  }

  c10::IValue call(const std::string& name, std::vector<c10::IValue> inputs) {
    const torch::jit::GraphOptimizerEnabledGuard unoptimised(false);
    const auto method = module_.get_method(name);
    if (!checked_modes_.contains({name, is_training()})) {
      detail::require_traced_mode(method, is_training());
      checked_modes_.emplace(name, is_training());
    }
    pass_on_modes();
    state_.lend_copies();
    auto result = method(std::move(inputs));
    state_.take_back_assignments();
    return result;
  }

  /// A part that has no weights has the mode of its parent. Parents come first.
  void pass_on_modes() {
    for (auto& [name, part] : scripted_parts_) {
      auto path = name;
      while (!path.empty() && !parts().contains(path))
        path.resize(path.find('.') == std::string::npos ? 0 : path.rfind('.'));
      if (part.hasattr("training"))
        part.setattr("training", path.empty() ? is_training() : parts().at(path)->is_training());
    }
  }

  torch::jit::Module module_;
  detail::ScriptState state_;
  std::vector<std::pair<std::string, torch::jit::Module>> scripted_parts_;
  std::set<std::pair<std::string, bool>> checked_modes_;
};

}  // namespace lockstep
