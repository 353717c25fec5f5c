#pragma once

#include <lockstep/detail/state/objects.hpp>
#include <lockstep/detail/state/state_io.hpp>

#include <torch/nn/module.h>

#include <map>
#include <memory>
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

}  // namespace lockstep::detail
