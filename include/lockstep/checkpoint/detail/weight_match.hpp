#pragma once

#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <torch/nn/module.h>

#include <functional>
#include <map>
#include <memory>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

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

/// Digests by name. A checkpoint holds them in place of the frozen parameters that the program loads for
/// itself.
using WeightDigests = std::map<std::string, std::string>;

inline std::string digest_of(const at::Tensor& weight) {
  const auto values = host_view_or_copy(weight);
  return fmt::format("{} {:08x}", dtype_and_shape(values), crc32c(values.const_data_ptr(), values.nbytes()));
}

inline WeightDigests frozen_digests(const torch::nn::Module& module) {
  std::map<const void*, std::string> by_tensor;
  for (const auto& parameter : module.parameters()) {
    if (!parameter.requires_grad()) by_tensor[parameter.unsafeGetTensorImpl()] = digest_of(parameter);
  }
  WeightDigests digests;
  for (const auto& [name, weight] : state_dict(module)) {
    if (const auto found = by_tensor.find(weight.unsafeGetTensorImpl()); found != by_tensor.end())
      digests[name] = found->second;
  }
  return digests;
}

/// The weights that a saved module left out, by whether `module` has those very values.
struct OmittedWeights {
  std::set<std::string> same;
  std::vector<std::string> other;

  OmittedWeights(const WeightDigests& saved, const torch::nn::Module& module) {
    const auto weights = state_dict(module);
    for (const auto& [name, digest] : saved) {
      const auto found = weights.find(name);
      if (found != weights.end() && digest_of(found->second) == digest) {
        same.insert(name);
      } else {
        other.push_back(name);
      }
    }
  }
};

}  // namespace lockstep::detail
