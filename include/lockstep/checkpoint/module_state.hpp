#pragma once

#include <lockstep/checkpoint/state_io.hpp>

#include <fmt/ranges.h>
#include <torch/nn/module.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Parameters and buffers, as in Python's `state_dict`. A tied one is there under each of its names.
inline NamedTensors module_weights(const torch::nn::Module& module) {
  NamedTensors weights;
  for (const auto& group : {module.named_parameters(), module.named_buffers()}) {
    for (const auto& item : group) {
      require(weights.emplace(item.key(), item.value()).second,
              "{} has a parameter and a buffer named '{}'; rename one", module.name(), item.key());
    }
  }
  return weights;
}

/// At most a few, for a message.
inline std::string first_few(const std::vector<std::string>& texts, std::string_view separator = ", ") {
  constexpr std::ptrdiff_t shown = 8;
  const auto more = std::ssize(texts) - shown;
  if (more <= 0) return fmt::format("{}", fmt::join(texts, separator));
  return fmt::format("{} and {} more", fmt::join(texts.begin(), texts.begin() + shown, separator), more);
}

/// How saved tensors fit a module's weights. Nothing changes until apply().
struct WeightMatch {
  std::vector<std::string> missing;     ///< In the module only.
  std::vector<std::string> unexpected;  ///< Among the saved only.
  std::vector<std::string> conflicts;   ///< A sentence each.
  std::vector<std::pair<at::Tensor, at::Tensor>> copies;

  WeightMatch(const torch::nn::Module& module, const NamedTensors& saved, bool convert_dtype) {
    const auto weights = module_weights(module);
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
      } else if (!same_bytes(source, saved.at(first->second))) {
        conflicts.push_back(
            fmt::format("{} and {} differ in the file and are tied here", first->second, name));
      }
    }
    for (const auto& [name, target] : weights) {
      if (!source_names.contains(target.unsafeGetTensorImpl())) missing.push_back(name);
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

 private:
  static bool same_bytes(const at::Tensor& a, const at::Tensor& b) {
    if (a.dtype() != b.dtype() || a.nbytes() != b.nbytes()) return false;
    return a.is_same(b) || a.nbytes() == 0 ||
           std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
  }
};

inline constexpr const char* weights_section = "weights";

inline void write_module(const StateWriter& writer, const torch::nn::Module& module) {
  const auto section = writer.section(weights_section);
  section.begin_fields();
  std::map<const void*, std::string> paths;
  for (const auto& [name, tensor] : module_weights(module)) {
    const auto field = section.field(name);
    const auto [first, is_first] = paths.emplace(tensor.unsafeGetTensorImpl(), field.path());
    is_first ? field.tensor(tensor) : field.tensor_at(first->second);
  }
}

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

inline void read_module(const StateReader& reader, const torch::nn::Module& module) {
  const WeightMatch match(module, saved_weights(reader), /*convert_dtype=*/false);
  const auto problems = match.problems(false, false);
  require(problems.empty(), "in {}, {}", reader.path(), problems);
  if (reader.applies()) match.apply();
}

}  // namespace lockstep::detail
