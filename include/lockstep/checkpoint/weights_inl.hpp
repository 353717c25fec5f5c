#pragma once

#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/json_reader.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/weight_match.hpp>
#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/checkpoint/weights.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/model_ref.hpp>

#include <c10/util/FunctionRef.h>
#include <torch/nn/module.h>

#include <cstddef>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

using IsWanted = c10::function_ref<bool(const std::string&)>;

/// The weights that a path holds. Those that were not wanted are undefined.
struct FoundWeights {
  NamedTensors tensors{};
  WeightDigests omitted{};
};

inline NamedTensors read_wanted(const std::filesystem::path& path, IsWanted wanted) {
  NamedTensors passed_over;
  const auto take = [&](const std::string& name) {
    return wanted(name) || !passed_over.try_emplace(name).second;
  };
  auto tensors = read_safetensors(File(path), take).tensors;
  tensors.merge(passed_over);
  return tensors;
}

/// Opens only the files that hold a wanted tensor.
inline NamedTensors read_sharded(const std::filesystem::path& index, IsWanted wanted) {
  const auto who = index.string();
  const File file(index);
  require_json_size(file.size(), who);
  const auto json = parse_json_object(file.read_at(0, static_cast<std::size_t>(file.size())), who);
  const auto& files = json_member(json, "weight_map");
  require<FileError>(files.is_object(),
                     "load_weights: {} has no weight_map; name the index of the safetensors files", who);
  NamedTensors tensors;
  std::map<std::string, std::set<std::string>> by_file;
  for (const auto& [name, shard] : files.get_ref<const Json::object_t&>()) {
    require<FileError>(shard.is_string(), "load_weights: {} names no file for {}", who, name);
    const auto place = std::filesystem::path(shard.get<std::string>()).lexically_normal();
    require<FileError>(place.is_relative() && !place.empty() && *place.begin() != "..",
                       "load_weights: {} puts {} in {}, outside its folder; name the files beside the index",
                       who, name, place.string());
    tensors.try_emplace(name);
    if (wanted(name)) by_file[shard.get<std::string>()].insert(name);
  }
  for (const auto& shard : by_file) {
    auto found = read_wanted(index.parent_path() / shard.first,
                             [&](const std::string& name) { return shard.second.contains(name); });
    for (const auto& name : shard.second) {
      tensors[name] = found[name];
      require<FileError>(found[name].defined(),
                         "load_weights: {} puts {} in {}, which lacks it; download the files again", who,
                         name, shard.first);
    }
  }
  return tensors;
}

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

/// Verifies the whole checkpoint.
inline FoundWeights read_from_checkpoint(std::filesystem::path folder, const std::string& model,
                                         IsWanted wanted) {
  const bool given = has_manifest(folder);
  if (!given) {
    const auto newest = newest_checkpoint(folder);
    require<FileError>(
        newest.has_value(),
        "load_weights: {} holds no checkpoint, no model.safetensors and no index of such files; "
        "weights in another form need saving as safetensors first",
        folder.string());
    folder = newest->path;
  }
  auto manifest = read_manifest(folder);
  if (given) verify_checkpoint(folder, manifest);
  const auto name = choose_model(manifest.objects, model, folder.string());
  SavedState state{std::move(manifest.objects)};
  const auto reader = JsonReader(state, at::kCPU, /*apply=*/false).field(name);
  const auto weights = reader.section(weights_section);
  std::set<std::string> needed;
  for (const auto& weight : weights.field_names()) {
    if (wanted(weight))
      needed.insert(
          json_text(json_member(state.objects[name][weights_section][weight], "tensor")).value_or(""));
  }
  state.file.tensors = read_wanted(folder / tensors_file_name,
                                   [&](const std::string& tensor) { return needed.contains(tensor); });
  return {reader.saved_weights(), reader.saved_digests()};
}

inline FoundWeights read_weights(const std::filesystem::path& path, const std::string& model,
                                 IsWanted wanted) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored))
    return {path.extension() == ".json" ? read_sharded(path, wanted) : read_wanted(path, wanted)};
  // A run may export into its own directory, whose checkpoints then still come first.
  if (!std::filesystem::exists(path / tensors_file_name, ignored) &&
      (has_manifest(path) || list_checkpoints(path).empty())) {
    for (const char* name :
         {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"}) {
      if (std::filesystem::exists(std::filesystem::symlink_status(path / name, ignored)))
        return read_weights(path / name, model, wanted);
    }
  }
  return read_from_checkpoint(path, model, wanted);
}

inline void export_module(const torch::nn::Module& module, const std::filesystem::path& path,
                          const ExportOptions& options) {
  NamedTensors weights;
  if (options.tied_copies) {
    weights = state_dict(module);
  } else {
    for (const auto& [name, tensor] : unique_weights(module)) weights[name] = tensor;
  }
  const auto notes = MirrorModule::notes_in(module);
  const auto parameters = module.named_parameters();
  NamedTensors written;
  for (const auto& [name, tensor] : weights) {
    const auto& first = notes.aliases.contains(name) ? notes.aliases.at(name) : name;
    const bool is_fixed =
        parameters.contains(first) ? !tensor.requires_grad() : notes.constant.contains(first);
    if (notes.not_persistent.contains(name) || (options.trainable_only && is_fixed)) continue;
    const auto in_file = options.rename ? options.rename(name) : name;
    require(in_file.empty() || written.emplace(in_file, tensor).second,
            "export_weights: rename gives {} the name {}, which another weight has; give each its own", name,
            in_file);
  }
  save_safetensors({.tensors = std::move(written), .metadata = {{"format", "pt"}}}, path);
}

/// The model's name for a saved tensor. Empty if the tensor is to be left out.
inline std::string name_in_model(const std::string& saved, const LoadWeightsOptions& options,
                                 const NamedTensors& own) {
  if (!saved.starts_with(options.prefix)) return {};
  auto name = saved.substr(options.prefix.size());
  if (options.rename) name = options.rename(name);
  // Files that came from TensorFlow, such as BERT's, have these names for the weights of a norm.
  const auto last = name.rfind('.') + 1;
  const auto word = name.substr(last);
  const auto modern = name.substr(0, last) + (word == "gamma" ? "weight" : word == "beta" ? "bias" : word);
  return !own.contains(name) && own.contains(modern) ? modern : name;
}

inline void list_unloaded(const std::filesystem::path& path, const char* what,
                          const std::vector<std::string>& names) {
  if (!names.empty())
    note("load_weights: {} {}: {}", path.string(), what, fmt::to_string(fmt::join(names, ", ")));
}

template <class Value>
std::map<std::string, Value> renamed(const std::map<std::string, Value>& saved,
                                     const LoadWeightsOptions& options, const NamedTensors& own) {
  std::map<std::string, Value> all;
  for (const auto& [old, value] : saved) {
    const auto name = name_in_model(old, options, own);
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

LOCKSTEP_INLINE void export_weights(const ModelRef& model, const std::filesystem::path& path,
                                    const ExportOptions& options) {
  detail::export_module(*model, path, options);
}

LOCKSTEP_INLINE LoadedWeights load_weights(const ModelRef& model, const std::filesystem::path& path,
                                           const LoadWeightsOptions& options) {
  const auto own = detail::state_dict(*model);
  const auto found = detail::read_weights(path, options.model, [&](const std::string& saved) {
    return own.contains(detail::name_in_model(saved, options, own));
  });
  const detail::OmittedWeights omitted(detail::renamed(found.omitted, options, own), *model);
  detail::require(
      omitted.other.empty() || options.allow_missing,
      "load_weights: {} was trained on other frozen weights ({}), and does not hold them; load that base "
      "first, or set allow_missing",
      path.string(), detail::first_few(omitted.other));
  auto settled = detail::MirrorModule::notes_in(*model).not_persistent;
  settled.insert(omitted.same.begin(), omitted.same.end());
  const detail::WeightMatch match(*model, detail::renamed(found.tensors, options, own), options.convert_dtype,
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
  detail::list_unloaded(path, "lacks these weights, which stay as they were", match.missing);
  detail::list_unloaded(path, "has these tensors, which the model lacks", match.unexpected);
  return {match.missing, match.unexpected};
}

}  // namespace lockstep
