#pragma once

#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/json.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/frozen_weights.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/state/state_io.hpp>
#include <lockstep/detail/state/weight_match.hpp>
#include <lockstep/detail/store/folders.hpp>

#include <c10/util/FunctionRef.h>

#include <cstddef>
#include <filesystem>
#include <map>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {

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
  const auto reader = StateReader(state, at::kCPU, /*apply=*/false).field(name);
  const auto weights = reader.section(weights_section);
  std::set<std::string> needed;
  for (const auto& weight : weights.field_names()) {
    if (wanted(weight))
      needed.insert(
          json_text(json_member(state.objects[name][weights_section][weight], "tensor")).value_or(""));
  }
  state.file.tensors = read_wanted(folder / tensors_file_name,
                                   [&](const std::string& tensor) { return needed.contains(tensor); });
  return {saved_weights(reader), saved_digests(reader)};
}

inline FoundWeights read_weights(const std::filesystem::path& path, const std::string& model,
                                 IsWanted wanted) {
  std::error_code ignored;
  if (!std::filesystem::is_directory(path, ignored))
    return {path.extension() == ".json" ? read_sharded(path, wanted) : read_wanted(path, wanted)};
  // A run may export into its own directory, whose checkpoints then still come first.
  if (!has_manifest(path) && list_checkpoints(path).empty()) {
    for (const char* name :
         {"model.safetensors", "model.safetensors.index.json", "adapter_model.safetensors"}) {
      if (std::filesystem::exists(std::filesystem::symlink_status(path / name, ignored)))
        return read_weights(path / name, model, wanted);
    }
  }
  return read_from_checkpoint(path, model, wanted);
}

}  // namespace lockstep::detail
