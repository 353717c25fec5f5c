#pragma once

#include <lockstep/checkpoint/detail/entries.hpp>
#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/remote_state.hpp>
#include <lockstep/checkpoint/detail/rescue_turn.hpp>
#include <lockstep/checkpoint/detail/restore.hpp>
#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/save_clock.hpp>
#include <lockstep/checkpoint/detail/saved_objects.hpp>
#include <lockstep/checkpoint/detail/store.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/exit_status.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/modules.hpp>

#include <c10/util/FunctionRef.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline void require_separate_branch(const CheckpointOptions& options) {
  const auto& from = options.resume_from;
  std::error_code absent;
  require(from.empty() || !std::filesystem::equivalent(has_manifest(from) ? from / ".." : from,
                                                       options.directory, absent),
          "Checkpointer: resume_from is {}, in the directory that this run would change; give the run "
          "another, or none",
          from.string());
}

/// `path` is a checkpoint, or a directory of them.
inline void open_named_checkpoint(const std::filesystem::path& path, const CheckpointOpener& open) {
  if (has_manifest(path)) return open(path, read_manifest(path));
  require<FileError>(first_valid_checkpoint(checkpoint_folders(path), open).has_value(),
                     "Checkpointer: resume_from is {}, where there is no checkpoint; give a folder such as "
                     "out/step-0000000500",
                     path.string());
}

inline void require_distinct_names(const NamedTexts& settings) {
  std::set<std::string> names;
  for (const auto& [name, value] : settings) {
    require_utf8_name(name, "Checkpointer");
    require(names.insert(name).second, "Checkpointer: two settings are named '{}'; rename one", name);
  }
}

/// The names under which `allow_changes` can have these settings.
inline std::set<std::string> names_in(const RunSettings& settings) {
  std::set<std::string> names;
  for (const auto& list : setting_lists) {
    for (const auto& [name, value] : settings.*list.member)
      names.insert({name, ResumeChanges::name_of(name)});
  }
  return names;
}

/// The checkpoint that a resume has restored.
struct Resumed {
  std::int64_t step = 0;
  RunSettings settings{};
  bool has_branched = false;  ///< True if it came from `resume_from`.
  Json reports{};
};

/// Saves objects and restores them, for a `Checkpointer` or a `Run`. Its calls have the contracts of the
/// former's, and are collective unless they are const.
class Checkpoints {
 public:
  /// Finds further differences, once the objects have their saved state.
  using Compare = std::function<void(const Resumed&, ResumeChanges&)>;

  Checkpoints(Group group, CheckpointOptions options, LoopOwner owner);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints();

  bool enabled() const { return !options_.directory.empty(); }
  bool may_resume() const { return enabled() || !options_.resume_from.empty(); }
  SavedObjects& objects() { return objects_; }
  const SaveClock& clock() const { return clock_; }

  /// Those given to `resume`, and the models' own.
  RunSettings settings() const;

  /// `settings` gives the program's. It is shown the checkpoint's, if there is one, since a run keeps the
  /// defaults that it was started with.
  std::optional<Resumed> resume(c10::function_ref<RunSettings(const RunSettings*)> settings,
                                const Compare& compare = {});

  /// Before the resume: the models have the newest checkpoint's state for as long as the result lives.
  std::shared_ptr<void> borrow_models();

  /// After a resume, before anything more is trained or saved. Refuses a module whose options have fallen
  /// back.
  void require_module_options();

  /// Throws what a save would, and if the disk has no room for one, but writes nothing.
  void rehearse();

  bool is_due(std::int64_t step);

  /// `is_stuck` says that the loop's latest update was skipped, as it was not finite.
  void save(std::int64_t step, std::optional<double> score, bool is_stuck = false);
  void wait();

  /// True if some object differed between the ranks when they were last compared.
  bool has_unequal_objects() const { return has_unequal_objects_; }

  /// Not collective. The main rank goes first if it lives.
  RescueTurn wait_for_rescue();

  /// Not collective. Saves this rank's state as that of all, and evicts nothing.
  void rescue(const RescueTurn& turn, Manifest manifest) const;

 private:
  struct Opened {
    std::string path;
    Manifest manifest;
    bool has_branched = false;
    std::unique_ptr<StreamedState> state{};
  };
  using UseState = c10::function_ref<void(SavedState, DistributedState*)>;

  void on_main(const std::function<void()>& work) const;
  void finish_writing();

  std::optional<Opened> open_newest();
  void check_names(const Opened* opened, ResumeChanges& changes);
  void refuse_if_due(const ResumeChanges& changes, const std::string& path) const;
  void with_state(Walk walk, UseState use);
  void write(Manifest manifest, SavedState state, DistributedState* others);

  Group group_;
  CheckpointOptions options_;
  SavedObjects objects_;
  SaveClock clock_;
  RunSettings settings_;
  std::vector<std::string> retired_;

  std::optional<std::int64_t> unchecked_since_;  ///< The resumed step, while modules' options may be unset.
  std::shared_ptr<CheckpointStore> store_;       ///< Set on the main rank.
  std::future<void> writing_;
  std::filesystem::path directory_;  ///< Absolute.
  std::string signature_;            ///< What the main rank has written in the directory's lock.
  bool has_unequal_objects_ = false;
};

inline Checkpoints::Checkpoints(Group group, CheckpointOptions options, LoopOwner owner)
    : group_(std::move(group)),
      options_(std::move(options)),
      objects_(group_, owner, may_resume(), options_.omit_frozen && enabled()),
      clock_(options_.every) {
  require(options_.keep >= 1, "Checkpointer: keep is {}; give 1 or more", options_.keep);
  if (const auto& time = options_.every.time)
    require(time->count() > 0, "Checkpointer: every is {} s; give a positive time", time->count());
  require_agreement(group_, {{"checkpoints", enabled() ? "on" : "off"},
                             {"resume_from", options_.resume_from.empty() ? "unset" : "set"},
                             {"allow_changes", fmt::format("{}", fmt::join(options_.allow_changes, ", "))}});
  if (!enabled()) return;
  const ActivityScope activity(group_, "checkpoint");
  on_main([&] {
    require_separate_branch(options_);
    store_ = std::make_shared<CheckpointStore>(options_);
  });
  directory_ = std::filesystem::absolute(options_.directory);
  signature_ = group_.broadcast(store_ ? store_->signature() : "");
}

inline Checkpoints::~Checkpoints() {
  try {
    finish_writing();
  } catch (const std::exception& error) {
    LostWork().report(fmt::format("Checkpointer: the last save failed: {}", error.what()));
  }
}

inline RunSettings Checkpoints::settings() const {
  auto all = settings_;
  for (const auto* model : objects_.all<ModelEntry>()) {
    for (const auto& setting : model->settings()) all.match_if_saved.push_back(setting);
  }
  return all;
}

inline std::optional<Resumed> Checkpoints::resume(c10::function_ref<RunSettings(const RunSettings*)> settings,
                                                  const Compare& compare) {
  const ActivityScope activity(group_, "resume");
  if (!objects_.is_sealed()) {
    objects_.note_start(objects_.all());
    objects_.add_implied_models();
  }
  const auto opened = open_newest();
  settings_ = settings(opened ? &opened->manifest.settings : nullptr);
  for (const auto& list : setting_lists) require_distinct_names(settings_.*list.member);
  ResumeChanges changes(options_.allow_changes);
  check_names(opened ? &*opened : nullptr, changes);
  if (!opened) {
    changes.throw_if_refused("Checkpointer: cannot start");
    rehearse();
    objects_.seal();
    return std::nullopt;
  }

  Resumed resumed{opened->manifest.step, opened->manifest.settings, opened->has_branched,
                  opened->manifest.reports};
  compare_settings(resumed.settings, this->settings(), changes);
  for (const auto& [name, value] : opened->state->state().objects.get_ref<const Json::object_t&>()) {
    if (!objects_.contains(name) && !SavedObjects::is_reserved(name))
      changes.add(name, name + " is present in the checkpoint and absent here");
  }
  Restore restore(objects_);
  restore.apply(objects_.all(), *opened->state, changes);
  if (compare) compare(resumed, changes);
  refuse_if_due(changes, opened->path);
  restore.keep();
  objects_.seal();
  if (group_.is_main()) changes.report();
  for (const auto* model : objects_.all<ModelEntry>()) {
    for (const auto& [name, parallel] : model->trainers()) parallel.note_resume();
  }

  bool has_unset = false;
  for (auto* model : objects_.all<ModelEntry>()) has_unset |= !model->options().find_unset().empty();
  unchecked_since_ = group_.all_reduce(has_unset, Reduce::max) ? std::optional(resumed.step) : std::nullopt;
  return resumed;
}

inline std::shared_ptr<void> Checkpoints::borrow_models() {
  const ActivityScope activity(group_, "resume");
  const auto opened = open_newest();
  if (!opened) return nullptr;
  const auto models = objects_.all<ModelEntry>();
  const Entries entries(models.begin(), models.end());
  objects_.note_start(entries);
  ResumeChanges changes(options_.allow_changes);
  auto restore = std::make_shared<Restore>(objects_);
  restore->apply(entries, *opened->state, changes);
  refuse_if_due(changes, opened->path);
  return restore;
}

inline void Checkpoints::require_module_options() {
  if (!unchecked_since_) return;
  for (auto* model : objects_.all<ModelEntry>()) {
    // A rank with no micro-batch may not have come to the code that sets it.
    const auto unset = model->options().find_unset();
    require(!group_.all_reduce(!unset.empty(), Reduce::min),
            "Checkpointer: cannot go on from step {}: {}. No checkpoint can restore that, so set it again "
            "after a "
            "resume, or go on with --allow-change module or, in code, allow_changes = {{\"module\"}}",
            *unchecked_since_, unset);
    model->options().forget_unset();
  }
  unchecked_since_.reset();
}

inline void Checkpoints::rehearse() {
  if (!enabled()) return;
  const ActivityScope activity(group_, "checkpoint");
  with_state(Walk::checkpoint, [&](SavedState state, DistributedState* /*others*/) {
    const auto header = safetensors_header_of(state.file, "Checkpointer");
    auto bytes = header.data_bytes() + std::ssize(encode_safetensors_header(header, "Checkpointer")) +
                 std::ssize(encode_manifest({.settings = settings(), .objects = std::move(state.objects)},
                                            "Checkpointer"));
    if (!objects_.is_sealed()) {
      for (auto* optimizers : objects_.all<OptimizersEntry>()) bytes += optimizers->bytes_to_come();
    }
    store_->require_room(bytes);
  });
}

inline bool Checkpoints::is_due(std::int64_t step) {
  const auto& every = options_.every;
  if (!every) return enabled() && group_.broadcast(clock_.is_due());
  require(
      every->unit == Unit::steps && every->count > 0,
      "Checkpointer: every is {}, but it knows only the step and the time; give 1 or more steps, or a time",
      to_string(*every));
  return enabled() && step % every->count == 0;
}

inline void Checkpoints::save(std::int64_t step, std::optional<double> score, bool is_stuck) {
  require(step >= 0, "Checkpointer: the step to save is {}; give 0 or more", step);
  if (!enabled()) return;
  const ActivityScope activity(group_, "checkpoint");
  const auto begin = SaveClock::Clock::now();
  require_sound_results(group_);
  if (!objects_.is_sealed()) objects_.add_implied_models();
  if (step != unchecked_since_) require_module_options();
  on_main([&] { finish_writing(); });
  with_state(options_.background ? Walk::background : Walk::checkpoint, [&](SavedState state,
                                                                            DistributedState* others) {
    const auto is_finite = [](const ModelEntry* entry) { return has_finite_parameters(*entry->model()); };
    write({.step = step,
           .score = score,
           .settings = settings(),
           .diverged = is_stuck || !std::ranges::all_of(objects_.all<ModelEntry>(), is_finite),
           .retired = retired_},
          std::move(state), others);
  });
  clock_.note_save(begin);
}

inline void Checkpoints::wait() {
  if (!enabled()) return;
  const ActivityScope activity(group_, "checkpoint");
  on_main([&] { finish_writing(); });
}

inline RescueTurn Checkpoints::wait_for_rescue() {
  if (writing_.valid()) writing_.wait();
  return RescueTurn(store_ ? store_ : store_after_main(directory_, signature_));
}

inline void Checkpoints::rescue(const RescueTurn& turn, Manifest manifest) const {
  auto state = objects_.capture(Walk::checkpoint, {}, /*as_main=*/true);
  manifest.settings = settings();
  manifest.retired = retired_;
  manifest.objects = std::move(state.objects);
  turn.save(std::move(manifest),
            [&](const ByteSink& sink) { stream_safetensors(state.file, "Checkpointer", sink); });
}

inline void Checkpoints::on_main(const std::function<void()>& work) const {
  succeed_together(group_, [&] {
    if (group_.is_main()) work();
  });
}

inline void Checkpoints::finish_writing() {
  if (writing_.valid()) writing_.get();
}

inline std::optional<Checkpoints::Opened> Checkpoints::open_newest() {
  if (!may_resume()) return std::nullopt;
  Opened opened;
  std::optional<File> tensors;
  on_main([&] {
    finish_writing();
    const auto open = [&](const std::filesystem::path& folder, const Manifest& found) {
      verify_file(tensors.emplace(folder / tensors_file_name), found.tensors);
      parse_safetensors_header(read_safetensors_header(*tensors), tensors->size(), tensors->path().string());
      opened.manifest = found;
      opened.path = folder.string();
    };
    const bool has_own = store_ && store_->open_newest(open);
    if (options_.resume_from.empty()) return;
    opened.has_branched = !has_own;
    if (has_own) return note("resume_from is not used, since this run has come to {}", opened.path);
    open_named_checkpoint(options_.resume_from, open);
  });
  auto& [path, manifest, has_branched, state] = opened;
  path = group_.broadcast(path);
  if (path.empty()) return std::nullopt;
  if (!options_.resume_from.empty()) has_branched = group_.broadcast(has_branched);
  if (group_.size() > 1) manifest = parse_manifest(group_.broadcast(encode_manifest(manifest, path)), path);
  state = std::make_unique<StreamedState>(group_, std::move(manifest.objects), manifest.format,
                                          std::move(tensors));
  return opened;
}

inline void Checkpoints::check_names(const Opened* opened, ResumeChanges& changes) {
  auto in_program = names_in(settings());
  for (const auto* entry : objects_.all()) {
    if (!SavedObjects::is_reserved(entry->name())) in_program.insert(entry->name());
  }
  std::set<std::string> in_checkpoint;
  if (opened != nullptr) {
    in_checkpoint = names_in(opened->manifest.settings);
    in_checkpoint.insert(opened->manifest.retired.begin(), opened->manifest.retired.end());
    for (const auto& object : opened->state->state().objects.get_ref<const Json::object_t&>())
      in_checkpoint.insert(object.first);
  }
  retired_ = changes.check_names(std::move(in_program), in_checkpoint);
}

inline void Checkpoints::refuse_if_due(const ResumeChanges& changes, const std::string& path) const {
  succeed_together(group_, [&] { changes.throw_if_refused("Checkpointer: cannot resume from " + path); });
}

/// Calls `use` on the main rank, with the state of all ranks. What others hold has placeholders for tensors.
inline void Checkpoints::with_state(Walk walk, UseState use) {
  const auto unequal = objects_.find_unequal();
  has_unequal_objects_ = !unequal.empty();
  if (!objects_.has_distributed_state() && unequal.empty())
    return on_main([&] { use(objects_.capture(walk, {}), nullptr); });
  DistributedState others(group_, [&] { return objects_.capture(Walk::checkpoint, unequal); });
  others.on_main([&] {
    auto state = objects_.capture(walk, unequal);
    others.add_to(state);
    use(std::move(state), &others);
  });
}

inline void Checkpoints::write(Manifest manifest, SavedState state, DistributedState* others) {
  if (others != nullptr && options_.background) std::exchange(others, nullptr)->fetch_all(state);
  auto task = [store = store_, state = std::move(state), others, manifest = std::move(manifest)]() mutable {
    // Moved out, so that the copy is freed as soon as it is written.
    const auto file = std::move(state.file);
    manifest.objects = std::move(state.objects);
    store->save(std::move(manifest), [&](const ByteSink& sink) {
      if (others == nullptr) return stream_safetensors(file, "Checkpointer", sink);
      stream_safetensors(file, "Checkpointer", sink,
                         [&](const std::string& name) { others->stream(name, sink); });
    });
  };
  if (options_.background) {
    writing_ = std::async(std::launch::async, std::move(task));
  } else {
    const ExitDelay delay(*state_of(group_).activity);
    task();
  }
}

}  // namespace lockstep::detail
