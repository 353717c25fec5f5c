#pragma once

#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/checkpoint/weights.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/state/frozen_weights.hpp>
#include <lockstep/detail/state/mirror_module.hpp>
#include <lockstep/detail/state/weight_match.hpp>
#include <lockstep/detail/state/weight_sources.hpp>
#include <lockstep/detail/step/model_tensors.hpp>
#include <lockstep/train/model_ref.hpp>

#include <torch/nn/module.h>

#include <filesystem>
#include <map>
#include <string>
#include <utility>

namespace lockstep {

namespace detail {

inline void export_module(const torch::nn::Module& module, const std::filesystem::path& path,
                          const ExportOptions& options) {
  NamedTensors weights;
  if (options.tied_copies) {
    weights = state_dict(module);
  } else {
    for (const auto& [name, tensor] : unique_weights(module)) weights[name] = tensor;
  }
  for (const auto& name : MirrorModule::notes_in(module).not_persistent) weights.erase(name);
  save_safetensors({.tensors = std::move(weights), .metadata = {{"format", "pt"}}}, path);
}

/// Empty if it is to be passed over.
inline std::string name_in_model(const std::string& saved, const LoadWeightsOptions& options) {
  if (!saved.starts_with(options.prefix)) return {};
  const auto name = saved.substr(options.prefix.size());
  return options.rename ? options.rename(name) : name;
}

template <class Value>
std::map<std::string, Value> renamed(const std::map<std::string, Value>& saved,
                                     const LoadWeightsOptions& options) {
  std::map<std::string, Value> all;
  for (const auto& [old, value] : saved) {
    const auto name = name_in_model(old, options);
    require(name.empty() || all.emplace(name, value).second,
            "load_weights: rename gives both {} and another tensor the name {}; return \"\" for one", old,
            name);
  }
  return all;
}

}  // namespace detail

LOCKSTEP_INLINE void export_weights(const torch::nn::Module& module, const std::filesystem::path& path) {
  detail::export_module(module, path, {});
}

LOCKSTEP_INLINE void export_weights(const ModelRef& model, const std::filesystem::path& path) {
  detail::export_module(*model, path, {});
}

LOCKSTEP_INLINE void export_weights(const ModelRef& model, const std::filesystem::path& path,
                                    const ExportOptions& options) {
  detail::export_module(*model, path, options);
}

LOCKSTEP_INLINE LoadedWeights load_weights(const ModelRef& model, const std::filesystem::path& path,
                                           const LoadWeightsOptions& options) {
  const auto own = detail::state_dict(*model);
  const auto found = detail::read_weights(path, options.model, [&](const std::string& saved) {
    return own.contains(detail::name_in_model(saved, options));
  });
  const detail::OmittedWeights omitted(detail::renamed(found.omitted, options), *model);
  detail::require(
      omitted.other.empty() || options.allow_missing,
      "load_weights: {} was trained on other frozen weights ({}), and does not hold them; load that base "
      "first, or set allow_missing",
      path.string(), detail::first_few(omitted.other));
  auto settled = detail::MirrorModule::notes_in(*model).not_persistent;
  settled.insert(omitted.same.begin(), omitted.same.end());
  const detail::WeightMatch match(*model, detail::renamed(found.tensors, options), options.convert_dtype,
                                  settled);
  const auto problems = match.problems(options.allow_missing, options.allow_unexpected);
  detail::require(
      problems.empty(),
      "load_weights: {} does not fit the model: {}; if that is intended, see prefix, rename, allow_missing, "
      "allow_unexpected and convert_dtype",
      path.string(), problems);
  detail::require(!match.copies.empty() || match.missing.empty(),
                  "load_weights: {} has none of the model's weights, such as {}; check the prefix",
                  path.string(), detail::first_few(match.missing));
  match.apply();
  return {match.missing, match.unexpected};
}

}  // namespace lockstep
