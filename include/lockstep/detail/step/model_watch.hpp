#pragma once

#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/state/module_switches.hpp>
#include <lockstep/detail/step/model_tensors.hpp>
#include <lockstep/train/model_ref.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <sstream>
#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// What a checkpoint cannot hold of a model: its form, and the options of its modules. They are compared at a
/// resume, and a change during the run gets a warning.
class ModelWatch {
 public:
  ModelWatch(std::string name, ModelRef model)
      : name_(std::move(name)), model_(std::move(model)), weights_(unique_weights(*model_)) {
    for (const auto& weight : weights_) known_.insert(weight.tensor.unsafeGetTensorImpl());
  }

  /// As they are at the run's start.
  NamedTexts settings() {
    modules_ = modules();
    std::vector<std::string> frozen;
    for (const auto& [name, tensor] : distinct(model_->named_parameters())) {
      if (!tensor.requires_grad()) frozen.push_back(name);
    }
    auto all = modules_;
    all.emplace_back(name_ + "/frozen", fmt::format("[{}]", first_few(frozen)));
    all.emplace_back(name_ + "/summed", fmt::format("{}", model_.buffer_options().summed));
    return all;
  }

  void warn_of_changes() {
    if (is_abandoned(model_) && !std::exchange(warned_of_owner_, true)) {
      warn(
          "Run: only the run still holds the module '{}', and goes on using and saving it; if its holder was "
          "assigned, copy the weights into it instead, as average_weights does",
          name_);
    }
    for (const auto& weight : unique_weights(*model_)) {
      if (warned_of_form_ || known_.contains(weight.tensor.unsafeGetTensorImpl())) continue;
      warned_of_form_ = true;
      warn(
          "Run: {}.{} was registered or replaced after the run took the model, so ranks do not keep it "
          "equal; complete the model first",
          name_, weight.name);
    }
    const auto now = modules();
    const auto [before, after] = std::ranges::mismatch(modules_, now);
    if (before == modules_.end() || after == now.end() || before->first != after->first ||
        std::exchange(warned_of_options_, true))
      return;
    warn(
        "Run: {} went from {} to {}, which no checkpoint holds; make sure that a resumed run sets it too, "
        "from the step's number or from state that is given to add",
        before->first, before->second, after->second);
  }

 private:
  /// Each as LibTorch prints it, which shows most options.
  NamedTexts modules() const {
    NamedTexts all;
    for (const auto& [name, part] : named_parts(*model_)) {
      std::ostringstream text;
      part->pretty_print(text);
      all.emplace_back(fmt::format("{}{}{}/module", name_, name.empty() ? "" : ".", name), text.str());
    }
    return all;
  }

  std::string name_;
  ModelRef model_;
  std::vector<NamedTensor> weights_;  ///< Held, so that no new tensor takes the address of one.
  std::unordered_set<const void*> known_;
  NamedTexts modules_;
  bool warned_of_owner_ = false;
  bool warned_of_form_ = false;
  bool warned_of_options_ = false;
};

}  // namespace lockstep::detail
