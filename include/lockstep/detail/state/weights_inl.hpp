#pragma once

#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/checkpoint/weights.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/json.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/state/state_io.hpp>
#include <lockstep/detail/state/weight_match.hpp>
#include <lockstep/detail/store/folders.hpp>
#include <lockstep/train/model_ref.hpp>

#include <torch/nn/module.h>
#include <nlohmann/json.hpp>

#include <cstddef>
#include <filesystem>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep {

namespace detail {

inline std::string choose_model(const Json& objects, const std::string& wanted, const std::string& who) {
  std::vector<std::string> models;
  for (const auto& [name, object] : objects.get_ref<const Json::object_t&>()) {
    if (!json_member(object, weights_section).is_object()) continue;
    if (name == wanted) return name;
    models.push_back(name);
  }
  require(!models.empty(), "load_weights: {} holds no model", who);
  require(wanted.empty() && models.size() == 1, "load_weights: model is '{}', and {} holds {}; name one",
          wanted, who, first_few(models));
  return models.front();
}

/// Verifies the whole checkpoint, but keeps only one model's tensors in memory.
inline NamedTensors checkpoint_weights(std::filesystem::path folder, const std::string& model) {
  const bool given = std::filesystem::exists(folder / manifest_file_name);
  if (!given) {
    const auto newest = newest_checkpoint(folder);
    require<FileError>(newest.has_value(), "load_weights: {} holds no checkpoint", folder.string());
    folder = newest->path;
  }
  auto manifest = read_manifest(folder);
  if (given) verify_checkpoint(folder, manifest);
  const auto name = choose_model(manifest.objects, model, folder.string());
  const auto start = state_path("", name) + '/';
  const auto of_model = [&](const std::string& tensor) { return tensor.starts_with(start); };
  const SavedState state{
      std::move(manifest.objects),
      read_safetensors(File(folder / tensors_file_name), of_model, [](const void*, std::size_t) {})};
  return saved_weights(StateReader(state, at::kCPU, /*apply=*/false).field(name));
}

}  // namespace detail

LOCKSTEP_INLINE void export_weights(const torch::nn::Module& module, const std::filesystem::path& path) {
  save_safetensors({.tensors = detail::state_dict(module), .metadata = {{"format", "pt"}}}, path);
}

LOCKSTEP_INLINE void export_weights(const ModelRef& model, const std::filesystem::path& path) {
  export_weights(*model, path);
}

LOCKSTEP_INLINE LoadedWeights load_weights(const ModelRef& model, const std::filesystem::path& path,
                                           const LoadWeightsOptions& options) {
  std::error_code ignored;
  const auto all = std::filesystem::is_directory(path, ignored)
                       ? detail::checkpoint_weights(path, options.model)
                       : load_safetensors(path).tensors;
  NamedTensors chosen;
  for (const auto& [name, tensor] : all) {
    if (name.starts_with(options.prefix)) chosen[name.substr(options.prefix.size())] = tensor;
  }
  const detail::WeightMatch match(*model, chosen, options.convert_dtype);
  const auto problems = match.problems(options.allow_missing, options.allow_unexpected);
  detail::require(
      problems.empty(),
      "load_weights: {} does not fit the model: {}; if that is intended, see prefix, allow_missing, "
      "allow_unexpected and convert_dtype",
      path.string(), problems);
  detail::require(!match.copies.empty() || match.missing.empty(),
                  "load_weights: {} has none of the model's weights, such as {}; check the prefix",
                  path.string(), detail::first_few(match.missing));
  match.apply();
  return {match.missing, match.unexpected};
}

}  // namespace lockstep
