#pragma once

#include <ATen/core/Tensor.h>
#include <torch/nn/module.h>

#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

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

}  // namespace lockstep::detail
