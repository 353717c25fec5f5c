#pragma once

#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/optimizers.hpp>

#include <ATen/core/Tensor.h>
#include <fmt/ranges.h>
#include <torch/nn/module.h>
#include <torch/optim/lbfgs.h>

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <set>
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

inline bool has_batch_norm(const torch::nn::Module& model) {
  return std::ranges::any_of(model.named_buffers().keys(),
                             [](const std::string& name) { return name.ends_with("running_mean"); });
}

/// The live `DataParallel`s whose models have BatchNorm. A `Loader` is given no model, and asks here.
inline std::atomic<int> batch_norm_users = 0;

/// True if no parameter that is trained holds a NaN or an infinity. Waits for the device.
inline bool has_finite_parameters(const torch::nn::Module& model) {
  std::map<c10::DeviceType, at::Tensor> zeros;
  for (const auto& parameter : model.parameters()) {
    if (!parameter.requires_grad() || !parameter.is_floating_point() || parameter.numel() == 0 ||
        parameter.layout() != at::kStrided || parameter.element_size() == 1)
      continue;
    const auto [least, most] = parameter.detach().aminmax();
    const auto zero = least * 0 + most * 0;
    auto& sum = zeros[zero.device().type()];
    sum = sum.defined() ? sum + zero.to(sum.device()) : zero;
  }
  return std::ranges::all_of(zeros, [](const auto& sum) { return sum.second.template item<double>() == 0; });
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

/// What Python knows of a model's weights, and LibTorch's modules cannot say.
struct WeightNotes {
  std::map<std::string, std::string> aliases;  ///< Further names of tied weights, with their first.
  std::set<std::string> constant;              ///< Buffers that forward never changes.
  std::set<std::string> not_persistent;        ///< Buffers that `state_dict` leaves out.
};

/// Holds the weights of a model from Python under their dotted names. A tied weight is registered once, so
/// that `parameters()` suits any optimizer.
class MirrorModule : public torch::nn::Module {
 public:
  /// The notes of all the mirrors in `module`, with names from there.
  static WeightNotes notes_in(const torch::nn::Module& module) {
    WeightNotes all;
    const auto add = [&](const std::string& prefix, const torch::nn::Module& part) {
      const auto* mirror = dynamic_cast<const MirrorModule*>(&part);
      if (mirror == nullptr) return;
      for (const auto& [alias, name] : mirror->notes_.aliases) all.aliases[prefix + alias] = prefix + name;
      for (const auto& name : mirror->notes_.constant) all.constant.insert(prefix + name);
      for (const auto& name : mirror->notes_.not_persistent) all.not_persistent.insert(prefix + name);
    };
    add("", module);
    for (const auto& part : module.named_modules("", /*include_self=*/false)) add(part.key() + '.', **part);
    return all;
  }

 protected:
  explicit MirrorModule(std::string name) : Module(std::move(name)) {}

  void mirror_parameter(const std::string& name, const at::Tensor& tensor, bool trainable) {
    part_for(name).register_parameter(last_word(name), tensor, trainable);
  }
  void mirror_buffer(const std::string& name, const at::Tensor& tensor) {
    part_for(name).register_buffer(last_word(name), tensor);
  }

  WeightNotes& notes() { return notes_; }
  /// The submodules, by name.
  const std::map<std::string, std::shared_ptr<Module>>& parts() const { return parts_; }

 private:
  static std::string last_word(const std::string& name) { return name.substr(name.rfind('.') + 1); }

  Module& part_for(const std::string& name) {
    const auto dot = name.rfind('.');
    if (dot == std::string::npos) return *this;
    const auto path = name.substr(0, dot);
    auto& part = parts_[path];
    if (!part) part = part_for(path).register_module(last_word(path), std::make_shared<Module>("Module"));
    return *part;
  }

  WeightNotes notes_;
  std::map<std::string, std::shared_ptr<Module>> parts_;
};

/// Parameters and buffers, as in Python's `state_dict`. A tied one is there under each of its names.
inline std::map<std::string, at::Tensor> state_dict(const torch::nn::Module& module) {
  std::map<std::string, at::Tensor> weights;
  for (const auto& group : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : group) {
      require(weights.emplace(item.key(), item.value()).second,
              "{} has a parameter and a buffer named '{}'; rename one", module.name(), item.key());
    }
  }
  for (const auto& [alias, name] : MirrorModule::notes_in(module).aliases) weights[alias] = weights.at(name);
  return weights;
}

/// All the parts of a module with their names. The first is the module itself, whose name is empty.
inline std::vector<std::pair<std::string, torch::nn::Module*>> named_parts(torch::nn::Module& module) {
  std::vector<std::pair<std::string, torch::nn::Module*>> parts{{"", &module}};
  for (const auto& part : module.named_modules("", /*include_self=*/false))
    parts.emplace_back(part.key(), part.value().get());
  return parts;
}

}  // namespace lockstep::detail
