#pragma once

#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/mirror_module.hpp>
#include <lockstep/detail/state/same_bits.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/state/state_io.hpp>

#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <torch/nn/module.h>

#include <functional>
#include <map>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Parameters and buffers, as in Python's `state_dict`. A tied one is there under each of its names.
inline NamedTensors state_dict(const torch::nn::Module& module) {
  NamedTensors weights;
  for (const auto& group : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : group) {
      require(weights.emplace(item.key(), item.value()).second,
              "{} has a parameter and a buffer named '{}'; rename one", module.name(), item.key());
    }
  }
  for (const auto& [alias, name] : MirrorModule::notes_in(module).aliases) weights[alias] = weights.at(name);
  return weights;
}

/// How saved tensors fit a module's weights. Nothing changes until apply().
struct WeightMatch {
  std::vector<std::string> missing;     ///< In the module only.
  std::vector<std::string> unexpected;  ///< Among the saved only.
  std::vector<std::string> conflicts;   ///< A sentence each.
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;

  /// `settled` are weights that need no source. `values` gives those of a saved tensor.
  WeightMatch(const torch::nn::Module& module, const NamedTensors& saved, bool convert_dtype,
              const std::set<std::string>& settled = {},
              const std::function<at::Tensor(const at::Tensor&)>& values = std::identity()) {
    const auto weights = state_dict(module);
    std::map<const void*, std::string> source_names;
    for (const auto& [name, source] : saved) {
      const auto found = weights.find(name);
      if (found == weights.end()) {
        unexpected.push_back(name);
        continue;
      }
      const auto& target = found->second;
      const auto [first, is_first] = source_names.emplace(target.unsafeGetTensorImpl(), name);
      const bool converts = convert_dtype && source.is_floating_point() && target.is_floating_point();
      if (source.sizes() != target.sizes() || (source.dtype() != target.dtype() && !converts)) {
        conflicts.push_back(fmt::format("{} is {} in the file and {} here", name, dtype_and_shape(source),
                                        dtype_and_shape(target)));
      } else if (is_first) {
        copies.emplace_back(target, source);
      } else if (const auto& other = saved.at(first->second);
                 !source.is_same(other) && !have_same_bits(values(source), values(other))) {
        conflicts.push_back(
            fmt::format("{} and {} differ in the file and are tied here", first->second, name));
      }
    }
    for (const auto& [name, target] : weights) {
      if (!source_names.contains(target.unsafeGetTensorImpl()) && !settled.contains(name))
        missing.push_back(name);
    }
  }

  /// Empty if the tensors fit.
  std::string problems(bool allow_missing, bool allow_unexpected) const {
    std::vector<std::string> all;
    if (!conflicts.empty()) all.push_back(first_few(conflicts, "; "));
    if (!missing.empty() && !allow_missing) all.push_back("the file lacks " + first_few(missing));
    if (!unexpected.empty() && !allow_unexpected) all.push_back("the model lacks " + first_few(unexpected));
    return first_few(all, "; ");
  }

  void apply() const {
    for (const auto& [target, source] : copies) copy_into(target, source);
  }
};

inline constexpr const char* weights_section = "weights";

inline NamedTensors saved_weights(const StateReader& reader) {
  const auto section = reader.section(weights_section);
  NamedTensors saved;
  for (const auto& name : section.field_names()) {
    const auto field = section.field(name);
    field.expect(!field.is_null(), "a tensor");
    saved[name] = field.tensor();
  }
  return saved;
}

}  // namespace lockstep::detail
