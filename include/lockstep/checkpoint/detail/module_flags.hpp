#pragma once

#include <lockstep/checkpoint/detail/json_reader.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/state_visitor.hpp>

#include <torch/nn/module.h>

#include <functional>
#include <map>
#include <string>

namespace lockstep::detail {

/// Which parameters the program has frozen or thawed since it started, and which modules it has put in
/// another mode. Only these changes are saved, so whatever else a later program starts with takes effect.
class ModuleFlags {
 public:
  using Mode = std::function<bool(const torch::nn::Module&)>;

  explicit ModuleFlags(torch::nn::Module& module) : module_(module) { note_start(); }

  void note_start() {
    first_requires_grad_ = requires_grad();
    first_training_ = training();
  }

  /// Modes are saved as they are at this call, since a program may save while it evaluates.
  void note_modes(const Mode& is_training = &torch::nn::Module::is_training) {
    changed_training_ = differing(training(is_training), first_training_);
  }

  void write(const JsonWriter& writer) const {
    const auto put = [&](const char* name, Flags changed) {
      if (!changed.empty()) write_state(writer.field(name), changed);
    };
    put(requires_grad_field, differing(requires_grad(), first_requires_grad_));
    put(training_field, changed_training_);
  }

  void read(const JsonReader& reader) {
    const auto get = [&](const char* name) {
      return reader.has(name) ? read_new_state<Flags>(reader.field(name)) : Flags();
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
  using Flags = std::map<std::string, bool>;
  static constexpr const char* requires_grad_field = ".requires_grad";
  static constexpr const char* training_field = ".training";

  static Flags differing(Flags now, const Flags& first) {
    std::erase_if(now, [&](const auto& one) {
      return !first.contains(one.first) || first.at(one.first) == one.second;
    });
    return now;
  }

  Flags requires_grad() const {
    Flags all;
    for (const auto& parameter : module_.named_parameters()) {
      if (parameter->defined()) all[parameter.key()] = parameter->requires_grad();
    }
    return all;
  }

  Flags training(const Mode& is_training = &torch::nn::Module::is_training) const {
    Flags all;
    for (const auto& [name, part] : named_parts(module_)) all[name] = is_training(*part);
    return all;
  }

  torch::nn::Module& module_;
  Flags first_requires_grad_;
  Flags first_training_;
  Flags changed_training_;
};

}  // namespace lockstep::detail
