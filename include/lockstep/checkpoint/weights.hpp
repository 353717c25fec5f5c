#pragma once

#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/module_state.hpp>
#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/train/model_ref.hpp>

#include <filesystem>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

struct LoadWeightsOptions {
  std::string model{};            ///< Its name in a checkpoint. Needed only if that has several models.
  std::string prefix{};           ///< Takes only the names that start with this, and removes it from them.
  bool allow_missing = false;     ///< Weights that the file lacks stay as they are.
  bool allow_unexpected = false;  ///< Tensors that the module lacks are ignored.
  bool convert_dtype = false;     ///< One floating-point type may be converted to another.
};

/// What `allow_missing` and `allow_unexpected` let through.
struct LoadedWeights {
  std::vector<std::string> missing{};
  std::vector<std::string> unexpected{};
};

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

/// Writes parameters and buffers as safetensors, named as in Python's `state_dict`. Equal weights give equal
/// bytes. Not collective: call it on one rank.
inline void export_weights(const torch::nn::Module& module, const std::filesystem::path& path) {
  save_safetensors({.tensors = detail::module_weights(module), .metadata = {{"format", "pt"}}}, path);
}
inline void export_weights(ModelRef model, const std::filesystem::path& path) {
  export_weights(*model, path);
}

/// Copies weights into the module from a safetensors file, a checkpoint, or the newest checkpoint of a
/// directory. If it throws, the module is as it was. Not collective.
inline LoadedWeights load_weights(ModelRef model, const std::filesystem::path& path,
                                  const LoadWeightsOptions& options = {}) {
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
