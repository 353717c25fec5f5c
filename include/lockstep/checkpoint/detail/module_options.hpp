#pragma once

#include <lockstep/checkpoint/detail/json_reader.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/detail/state_visitor.hpp>

#include <fmt/format.h>
#include <torch/nn/module.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/dropout.h>

#include <map>
#include <sstream>
#include <string>
#include <utility>

namespace lockstep::detail {

/// The option of a `Kind` that programs change as they train: a dropout's p, or a BatchNorm's momentum.
template <class Kind, class... Others>
double* tuned_option_among(torch::nn::Module& module) {
  if (auto* known = module.as<Kind>()) {
    if constexpr (requires { known->options.p(); }) {
      return &known->options.p();
    } else {
      auto& momentum = known->options.momentum();
      return momentum ? &*momentum : nullptr;
    }
  }
  if constexpr (sizeof...(Others) > 0) return tuned_option_among<Others...>(module);
  return nullptr;
}

inline double* tuned_option(torch::nn::Module& module) {
  using namespace torch::nn;
  return tuned_option_among<Dropout, Dropout2d, Dropout3d, AlphaDropout, FeatureAlphaDropout, BatchNorm1d,
                            BatchNorm2d, BatchNorm3d>(module);
}

/// The options of a model's modules, as LibTorch prints them. Of those that the program changes during the
/// run, a resume restores the tuned ones. LibTorch has no way to set the others, so the program must do that
/// again.
class ModuleOptions {
 public:
  ModuleOptions(std::string name, torch::nn::Module& module) : name_(std::move(name)), module_(module) {}

  void note_start() {
    first_texts_ = texts();
    first_numbers_ = numbers();
  }

  /// What the program starts with.
  NamedTexts settings() const {
    NamedTexts all{{name_ + " (the number of modules)/module", std::to_string(first_texts_.size())}};
    for (const auto& [part, text] : first_texts_) all.emplace_back(full_name(part) + "/module", text);
    return all;
  }

  void write(const JsonWriter& writer) const {
    auto tuned = numbers();
    auto changed = unset_;
    for (const auto& [part, text] : texts()) {
      if (!tuned.contains(part) && first_texts_.contains(part) && first_texts_.at(part) != text)
        changed[part] = text;
    }
    std::erase_if(tuned, [&](const auto& one) {
      return !first_numbers_.contains(one.first) || first_numbers_.at(one.first) == one.second;
    });
    if (!tuned.empty()) write_state(writer.field(tuned_field), tuned);
    if (!changed.empty()) write_state(writer.field(changed_field), changed);
  }

  void read(const JsonReader& reader) {
    auto tuned = reader.has(tuned_field) ? read_new_state<Numbers>(reader.field(tuned_field)) : Numbers();
    auto changed = reader.has(changed_field) ? read_new_state<Texts>(reader.field(changed_field)) : Texts();
    if (!reader.applies()) return;
    tuned.insert(first_numbers_.begin(), first_numbers_.end());
    for (const auto& [name, part] : named_parts(module_)) {
      if (auto* option = tuned_option(*part); option != nullptr && tuned.contains(name))
        *option = tuned[name];
    }
    unset_ = reader.changes().allows("module") ? Texts() : std::move(changed);
  }

  /// Describes a module that the saved run had changed, and that is still as the program made it. Empty if
  /// none is.
  std::string find_unset() {
    if (unset_.empty()) return {};
    auto now = texts();
    std::erase_if(unset_, [&](const auto& one) { return now[one.first] != first_texts_[one.first]; });
    if (unset_.empty()) return {};
    const auto& [part, saved] = *unset_.begin();
    return fmt::format("the run had made {} {}, and it is {} again", full_name(part), saved, now[part]);
  }

  /// Call once some rank has set them all.
  void forget_unset() { unset_.clear(); }

 private:
  using Texts = std::map<std::string, std::string>;
  using Numbers = std::map<std::string, double>;
  static constexpr const char* tuned_field = ".tuned";
  static constexpr const char* changed_field = ".changed";

  std::string full_name(const std::string& part) const { return part.empty() ? name_ : name_ + '.' + part; }

  Texts texts() const {
    Texts all;
    for (const auto& [name, part] : named_parts(module_)) {
      std::ostringstream text;
      part->pretty_print(text);
      all[name] = text.str();
    }
    return all;
  }

  Numbers numbers() const {
    Numbers all;
    for (const auto& [name, part] : named_parts(module_)) {
      if (const auto* option = tuned_option(*part)) all[name] = *option;
    }
    return all;
  }

  std::string name_;
  torch::nn::Module& module_;
  Texts first_texts_;
  Numbers first_numbers_;
  Texts unset_;
};

}  // namespace lockstep::detail
