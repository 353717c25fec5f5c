#pragma once

#include <lockstep/checkpoint/detail/checkpoints.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/restore.hpp>
#include <lockstep/checkpoint/detail/saved_objects.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/exit_status.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/data/detail/contents.hpp>
#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/run/detail/differences.hpp>
#include <lockstep/run/detail/model_watch.hpp>
#include <lockstep/run/detail/run_state.hpp>
#include <lockstep/run/detail/settings.hpp>
#include <lockstep/run/options.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A run's checkpoints: what they hold and compare, and whether one is due.
class RunSaves {
 public:
  /// Collective.
  RunSaves(const Group& group, const RunOptions& options)
      : group_(group), options_(options), checkpoints_(group, options.checkpoints, LoopOwner::run) {}

  bool enabled() const { return checkpoints_.enabled(); }
  Checkpoints& checkpoints() { return checkpoints_; }
  SavedObjects& objects() { return checkpoints_.objects(); }
  const std::optional<std::int64_t>& saved_step() const { return saved_step_; }

  void add_model(const std::string& name, const ModelRef& model, const NamedTexts& settings) {
    objects().add_model(name, model);
    watches_.emplace_back(name, model);
    append(model_settings_, settings);
  }

  /// Collective. Restores the newest checkpoint, if there is one, and returns its settings. `keep_defaults`
  /// is shown them first.
  std::optional<SavedSettings> resume(Feed& feed, RunState& state,
                                      c10::function_ref<void(const RunSettings&)> keep_defaults) {
    require_same_program();
    const auto contents = shared_contents(feed);
    const auto data = feed.summary();
    const auto& own = options_.settings;
    const bool own_data = find_text(own.match_if_saved, "data") || find_text(own.may_change, "data");
    const auto settings = [&](const RunSettings* stored) {
      if (stored != nullptr) keep_defaults(*stored);
      return settings_for(feed.reader(), own_data || contents.is_known() ? "" : data.digest);
    };

    SavedSettings saved;
    const auto resumed = checkpoints_.resume(settings, [&](const Resumed& from, ResumeChanges& changes) {
      saved = parse_saved_settings(from.settings);
      if (saved.has_length) compare_length(saved.length, options_, feed.reader(), changes);
      compare_pass_over(saved.pass_over, options_.pass_over, from.step, changes);
      if (own_data) return;
      const bool same_machine =
          std::ranges::all_of(rounding_settings(group_.device()), [&](const auto& setting) {
            return find_text(from.settings.affect_bits, setting.first) == setting.second;
          });
      compare_contents(state.data, contents, same_machine, changes);
      // Version 0.2 knew data in memory by their digest().
      if (const auto digest = find_text(from.settings.may_change, "data");
          digest && contents.is_known() && same_machine && !data.digest.empty())
        changes.compare("data", *digest, data.digest);
    });
    state.data = contents;
    for (auto& watch : watches_) watch.note_start();
    if (!resumed) return std::nullopt;
    saved_step_ = resumed->step;
    has_branched_ = resumed->has_branched;
    missed_reports_ = resumed->reports;
    return saved;
  }

  /// True if the resume was from `resume_from`.
  bool has_branched() const { return has_branched_; }

  /// What the checkpoint that was resumed holds for the logs.
  Json take_missed_reports() { return std::exchange(missed_reports_, {}); }

  /// Without the data and the modules' options: a fingerprint's digests show where those differ.
  NamedTexts fingerprint_settings() const {
    const auto settings = checkpoints_.settings();
    NamedTexts all;
    for (const auto& list : setting_lists) append(all, settings.*list.member);
    std::erase_if(all,
                  [](const auto& each) { return each.first == "data" || each.first.ends_with("/module"); });
    return all;
  }

  /// Cheap enough for every step.
  void require_held_models() const {
    for (const auto& watch : watches_) {
      if (enabled()) watch.require_held();
    }
  }

  void require_same_weights() const {
    for (const auto& watch : watches_) watch.require_same_weights();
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
  const std::optional<double>& score() const { return score_; }

  /// True if a save is due, or there are steps to lose.
  bool has_unsaved(std::int64_t steps) const {
    return enabled() && (due_ || steps > saved_step_.value_or(0));
  }

  /// Collective.
  void save(std::int64_t step, bool is_stuck) {
    saved_step_.reset();
    checkpoints_.save(step, score_, is_stuck);
    saved_step_ = step;
    forget_request();
  }

  /// For weights that are no longer finite, from which no run could go on.
  void pass_up(std::int64_t step) {
    forget_request();
    if (group_.is_main() && !std::exchange(has_passed_up_, true))
      warn("Run: the weights are not finite at step {}, so nothing is saved while that lasts", step);
  }

  /// Collective.
  void wait() {
    const auto step = std::exchange(saved_step_, std::nullopt);
    checkpoints_.wait();
    saved_step_ = step;
    if (step && step >= lost_step_) lost_work_.withdraw();
  }

  void report_lost(std::int64_t step, std::string_view cause) {
    lost_step_ = step;
    lost_work_.report(
        fmt::format("Run: the loop was left after step {}, which is not saved: {}", step, cause));
  }

 private:
  static void append(NamedTexts& to, const NamedTexts& more) {
    to.insert(to.end(), more.begin(), more.end());
  }

  RunSettings settings_for(const StepReader& reader, const std::string& digest) const {
    auto settings = options_.settings;
    if (!digest.empty()) settings.match_if_saved.emplace_back("data", digest);
    append(settings.must_match, deciding_settings(options_));
    append(settings.must_match, settings_of(reader.identity()));
    append(settings.affect_bits, rounding_settings(group_.device()));
    append(settings.match_if_saved, {{"full_determinism", fmt::to_string(options_.full_determinism)}});
    append(settings.match_if_saved, model_settings_);
    append(settings.may_change,
           {{"length", text_of(options_.length)}, {"pass_over", text_of(options_.pass_over)}});
    return settings;
  }

  /// Collective. What must not change at a resume must not differ between ranks either.
  void require_same_program() {
    auto all = options_.settings.must_match;
    append(all, options_.settings.match_if_saved);
    for (const auto* model : objects().all<ModelEntry>()) append(all, model->settings());
    require_agreement(group_, all);
  }

  /// Collective. The main rank's. Fetching samples leaves the saved objects as they were, though the
  /// dataset's own random engine may be one.
  DataContents shared_contents(Feed& feed) {
    DataContents contents;
    if (!checkpoints_.may_resume() && group_.size() == 1) return contents;
    succeed_together(group_, [&] { contents = feed.contents_in_memory(); });
    const auto mains = group_.broadcast(contents);
    succeed_together(group_, [&] {
      require(contents.checksum == mains.checksum || contents.differs_only_by_rounding(mains),
              "Run: rank {} has other data than rank 0; give every rank the whole dataset, and make random "
              "data after the Run",
              group_.rank());
      if (!group_.is_main() || contents.is_known() || !checkpoints_.may_resume() ||
          !feed.can_fetch_contents())
        return;
      const auto added = objects().all<ObjectEntry>();
      const auto before = objects().checksum_of_objects();
      Restore restore(objects());
      restore.remember({added.begin(), added.end()});
      contents = feed.fetch_contents();
      if (objects().checksum_of_objects() == before) restore.keep();
    });
    return group_.broadcast(contents);
  }

  void forget_request() {
    due_ = requested_ = false;
    score_.reset();
  }

  Group group_;
  const RunOptions& options_;
  Checkpoints checkpoints_;
  std::vector<ModelWatch> watches_;
  NamedTexts model_settings_;
  std::optional<std::int64_t> saved_step_;  ///< The step of the latest checkpoint. Empty after a failed save.
  bool has_branched_ = false;
  Json missed_reports_;
  bool due_ = false;
  bool requested_ = false;
  bool has_passed_up_ = false;
  std::optional<double> score_;
  LostWork lost_work_;
  std::int64_t lost_step_ = 0;
};

}  // namespace lockstep::detail
