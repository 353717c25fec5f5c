#pragma once

#include <lockstep/detail/base/crc32c.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/state_io.hpp>
#include <lockstep/detail/state/weight_match.hpp>

#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <torch/nn/module.h>

#include <map>
#include <set>
#include <string>

#include <vector>

namespace lockstep::detail {

/// By name. A checkpoint holds them in place of the frozen parameters that the program loads for itself.
using WeightDigests = std::map<std::string, std::string>;

inline constexpr const char* frozen_field = ".frozen";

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

inline WeightDigests saved_digests(const StateReader& reader) {
  WeightDigests digests;
  if (!reader.has(frozen_field)) return digests;
  const auto field = reader.field(frozen_field);
  for (const auto& name : field.field_names()) digests[name] = field.field(name).text();
  return digests;
}

}  // namespace lockstep::detail
