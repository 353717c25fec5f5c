#pragma once

#include <lockstep/checkpoint/detail/checkpoints.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/run/detail/settings.hpp>
#include <lockstep/run/options.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <optional>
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

  /// The modules' options, which later calls of `warn_of_changes` compare with.
  const NamedTexts& note_module_options() { return modules_ = modules(); }

  NamedTexts form() const {
    std::vector<std::string> frozen;
    for (const auto& [name, tensor] : distinct(model_->named_parameters())) {
      if (!tensor.requires_grad()) frozen.push_back(name);
    }
    NamedTexts all;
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
  /// Each module as LibTorch prints it, which shows most options.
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

/// A run's checkpoints: what they hold and compare, and whether one is due.
class RunSaves {
 public:
  /// Collective.
  RunSaves(const Group& group, const RunOptions& options)
      : group_(group), options_(options), checkpoints_(group, with_implied_changes(options.checkpoints)) {}

  bool enabled() const { return checkpoints_.enabled(); }
  StateRegistry& registry() { return checkpoints_.registry(); }
  const std::optional<std::int64_t>& saved_step() const { return saved_step_; }

  void add_model(const std::string& name, const ModelRef& model, const NamedTexts& settings) {
    registry().add_model(name, model, /*compare_weights=*/false);
    watches_.emplace_back(name, model);
    append(model_settings_, settings);
  }

  /// Collective. Restores the newest checkpoint, if there is one, and returns its settings.
  std::optional<SavedSettings> resume(const OrderIdentity& order, const DataSummary& data) {
    auto settings = options_.settings;
    const bool own_data =
        find_text(settings.match_if_saved, "data") || find_text(settings.may_change, "data");
    if (!data.digest.empty() && !own_data)
      (data.from_files ? settings.match_if_saved : settings.may_change).emplace_back("data", data.digest);
    append(settings.must_match, deciding_settings(options_));
    append(settings.must_match, settings_of(order));
    append(settings.affect_bits, rounding_settings(options_, group_.device()));
    append(settings.may_change, {{"length", text_of(options_.length)}});
    append(settings.may_change, {{"pass_over", text_of(options_.pass_over)}});
    append(settings.may_change, model_settings_);
    for (const auto& watch : watches_) append(settings.may_change, watch.form());
    // Fingerprints leave out the data and the modules' options: their digests show where those differ.
    all_settings_.clear();
    for (const auto& list : setting_lists) append(all_settings_, settings.*list.member);
    std::erase_if(all_settings_, [](const auto& each) { return each.first == "data"; });
    for (auto& watch : watches_) append(settings.may_change, watch.note_module_options());

    const auto resumed = checkpoints_.resume(settings);
    if (!resumed) return std::nullopt;
    saved_step_ = resumed->step;
    has_branched_ = resumed->has_branched;
    auto saved = parse_saved_settings(resumed->settings);
    if (group_.is_main()) warn_of_past_ranges(saved.pass_over);
    return saved;
  }

  /// True if the resume was from `resume_from`.
  bool has_branched() const { return has_branched_; }
  const NamedTexts& all_settings() const { return all_settings_; }

  void warn_of_changes() {
    for (auto& watch : watches_) {
      if (group_.is_main()) watch.warn_of_changes();
    }
  }

  /// A save that the program asks for, as against one by `checkpoints.every`. A score stays until another
  /// replaces it.
  void request(std::optional<double> score) {
    due_ = requested_ = true;
    if (score) score_ = score;
  }

  void set_due() { due_ = true; }
  bool is_due() const { return due_; }
  bool is_requested() const { return requested_; }

  /// Collective.
  void save(std::int64_t step) {
    saved_step_.reset();
    checkpoints_.save(step, score_);
    saved_step_ = step;
    due_ = requested_ = false;
    score_.reset();
  }

  /// Collective.
  void wait() {
    const auto step = std::exchange(saved_step_, std::nullopt);
    checkpoints_.wait();
    saved_step_ = step;
  }

 private:
  static void append(NamedTexts& to, const NamedTexts& more) {
    to.insert(to.end(), more.begin(), more.end());
  }

  void warn_of_past_ranges(const std::vector<StepRange>& saved) const {
    for (const auto& range : options_.pass_over) {
      if (range.first > *saved_step_ || std::ranges::count(saved, range.first, &StepRange::first) > 0)
        continue;
      warn(
          "Run: pass_over begins at step {}, but the checkpoint was trained up to step {}; start from an "
          "earlier one with resume_from",
          range.first, *saved_step_);
    }
  }

  /// The length may always change. Other data have another size and digest, so one name allows them.
  static CheckpointOptions with_implied_changes(CheckpointOptions options) {
    auto& names = options.allow_changes;
    const auto has = [&](const char* name) { return std::ranges::count(names, name) > 0; };
    if (has("data")) names.insert(names.end(), {"dataset size", "shards"});
    if (has("dataset size") || has("shards")) names.emplace_back("data");
    names.emplace_back("length");
    return options;
  }

  Group group_;
  const RunOptions& options_;
  Checkpoints checkpoints_;
  std::vector<ModelWatch> watches_;
  NamedTexts model_settings_;
  NamedTexts all_settings_;
  std::optional<std::int64_t> saved_step_;  ///< The step of the latest checkpoint. Empty after a failed save.
  bool has_branched_ = false;
  bool due_ = false;
  bool requested_ = false;
  std::optional<double> score_;
};

}  // namespace lockstep::detail
