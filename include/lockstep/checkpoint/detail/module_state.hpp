#pragma once

#include <lockstep/checkpoint/detail/json_state.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/state_visitor.hpp>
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

/// All the parts of a module with their names. The first is the module itself, whose name is empty.
inline std::vector<std::pair<std::string, torch::nn::Module*>> named_parts(torch::nn::Module& module) {
  std::vector<std::pair<std::string, torch::nn::Module*>> parts{{"", &module}};
  for (const auto& part : module.named_modules("", /*include_self=*/false))
    parts.emplace_back(part.key(), part.value().get());
  return parts;
}

/// Which parameters the program has frozen or thawed since it started, and which modules it has put in
/// another mode. Only these changes are saved, so whatever else a later program starts with takes effect.
class ModuleSwitches {
 public:
  explicit ModuleSwitches(torch::nn::Module& module) : module_(module) { note_start(); }

  void note_start() {
    first_requires_grad_ = requires_grad();
    first_training_ = training();
  }

  /// Modes are saved as they are at this call, since a program may save while it evaluates.
  void note_modes() { changed_training_ = differing(training(), first_training_); }

  void write(const StateWriter& writer) const {
    const auto put = [&](const char* name, Switches changed) {
      if (!changed.empty()) write_state(writer.field(name), changed);
    };
    put(requires_grad_field, differing(requires_grad(), first_requires_grad_));
    put(training_field, changed_training_);
  }

  void read(const StateReader& reader) {
    const auto get = [&](const char* name) {
      return reader.has(name) ? read_new_state<Switches>(reader.field(name)) : Switches();
    };
    auto wanted = get(requires_grad_field);
    auto modes = get(training_field);
    if (!reader.applies()) return;

    wanted.insert(first_requires_grad_.begin(), first_requires_grad_.end());
    for (const auto& parameter : module_.named_parameters()) {
      const auto found = wanted.find(parameter.key());
      if (found != wanted.end() && found->second != parameter->requires_grad())
        parameter->set_requires_grad(found->second);
    }
    if (modes.empty() && changed_training_.empty()) return;
    changed_training_ = modes;
    modes.insert(first_training_.begin(), first_training_.end());
    // Parents come first, so a child's own mode overrides its parent's.
    for (const auto& [name, part] : named_parts(module_)) {
      if (modes.contains(name)) part->train(modes[name]);
    }
  }

 private:
  using Switches = std::map<std::string, bool>;
  static constexpr const char* requires_grad_field = ".requires_grad";
  static constexpr const char* training_field = ".training";

  static Switches differing(Switches now, const Switches& first) {
    std::erase_if(now, [&](const auto& one) {
      return !first.contains(one.first) || first.at(one.first) == one.second;
    });
    return now;
  }

  Switches requires_grad() const {
    Switches all;
    for (const auto& parameter : module_.named_parameters()) {
      if (parameter->defined()) all[parameter.key()] = parameter->requires_grad();
    }
    return all;
  }

  Switches training() const {
    Switches all;
    for (const auto& [name, part] : named_parts(module_)) all[name] = part->is_training();
    return all;
  }

  torch::nn::Module& module_;
  Switches first_requires_grad_;
  Switches first_training_;
  Switches changed_training_;
};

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
