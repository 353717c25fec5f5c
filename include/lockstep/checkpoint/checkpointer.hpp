#pragma once

#include <lockstep/checkpoint/options.hpp>
#include <lockstep/checkpoint/registry.hpp>
#include <lockstep/checkpoint/store.hpp>
#include <lockstep/checkpoint/together.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/train/model_ref.hpp>

#include <algorithm>
#include <cstdint>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// Saves named objects to a directory, and restores them. Only the main rank touches the directory: it saves
/// its own objects, and on resume sends their state to the others.
class Checkpointer {
 public:
  /// Collective. Creates the directory and locks it. With none, resume, save and wait do nothing.
  Checkpointer(Group group, CheckpointOptions options)
      : group_(std::move(group)), options_(std::move(options)) {
    detail::require(options_.keep >= 1, "Checkpointer: keep is {}; give 1 or more", options_.keep);
    detail::require_agreement(group_, {{"checkpoints", enabled() ? "on" : "off"}});
    if (!enabled()) return;
    const detail::Place place(group_, "checkpoint");
    on_main([&] { store_ = std::make_shared<detail::CheckpointStore>(options_); });
  }
  Checkpointer(Checkpointer&&) = default;

  /// Lets a background save finish. Call wait() to learn of its failure by an exception.
  ~Checkpointer() {
    try {
      finish_writing();
    } catch (const std::exception& error) {
      detail::warn("Checkpointer: the last save failed: {}", error.what());
    }
  }

  /// The object must outlive every save. Objects are restored in the order in which they were added.
  template <Saveable T>
  void add(std::string name, T& object) {
    require_not_resumed(name);
    registry_.add(std::move(name), object);
  }

  /// The optimizers' state and group options, under the module's parameter names. Not the module itself.
  void add(const std::string& name, ModelRef model, const Optimizers& optimizers) {
    require_not_resumed(name);
    registry_.add(name, *model, optimizers);
  }

  /// Collective. Restores every object from the newest whole checkpoint and returns its step, or nothing if
  /// there is no checkpoint. If it throws, it does so on all ranks, and the objects are as they were.
  std::optional<std::int64_t> resume(const RunSettings& settings = {}) {
    for (const auto* list : {&settings.must_match, &settings.affect_bits}) require_distinct_names(*list);
    const auto step = enabled() ? restore_newest(settings) : std::nullopt;
    settings_ = settings;
    resumed_ = true;
    return step;
  }

  /// Collective. Returns once the checkpoint is on the disk or, in the background, once the state is copied.
  /// Saving a step again replaces it, and keeps its score unless given another.
  void save(std::int64_t step, std::optional<double> score = {}) {
    detail::require(step >= 0, "Checkpointer: the step to save is {}; give 0 or more", step);
    if (!enabled()) return;
    const detail::Place place(group_, "checkpoint");
    on_main([&] {
      finish_writing();
      auto write = [store = store_, state = registry_.capture(/*copy_tensors=*/options_.background),
                    manifest =
                        detail::Manifest{.step = step, .score = score, .settings = settings_}]() mutable {
        // Moved out, so that the copy is freed as soon as it is written.
        const auto file = std::move(state.file);
        manifest.objects = std::move(state.objects);
        store->save(std::move(manifest), [&](const detail::ByteSink& sink) {
          detail::stream_safetensors(file, "Checkpointer", sink);
        });
      };
      if (options_.background) {
        writing_ = std::async(std::launch::async, std::move(write));
      } else {
        write();
      }
    });
  }

  /// Collective. Returns once a background save is on the disk, and throws on all ranks if it failed.
  void wait() {
    if (!enabled()) return;
    const detail::Place place(group_, "checkpoint");
    on_main([&] { finish_writing(); });
  }

 private:
  bool enabled() const { return !options_.directory.empty(); }

  void on_main(const std::function<void()>& work) const {
    detail::succeed_together(group_, [&] {
      if (group_.is_main()) work();
    });
  }

  void finish_writing() {
    if (writing_.valid()) writing_.get();
  }

  void require_not_resumed(const std::string& name) const {
    detail::require<UsageError>(
        !resumed_, "Checkpointer: '{}' is added after the resume, so it would not be restored; add it before",
        name);
  }

  static void require_distinct_names(const detail::NamedTexts& settings) {
    std::set<std::string> names;
    for (const auto& [name, value] : settings) {
      detail::require_utf8_name(name, "Checkpointer");
      detail::require(names.insert(name).second, "Checkpointer: two settings are named '{}'; rename one",
                      name);
    }
  }

  std::optional<std::int64_t> restore_newest(const RunSettings& settings) {
    const detail::Place place(group_, "resume");
    detail::Manifest manifest;
    detail::SavedState state;
    std::string path;
    on_main([&] {
      finish_writing();
      const auto newest = store_->open_newest([&](const std::filesystem::path& folder, const auto& found) {
        state.file = read_checked(detail::File(folder / detail::tensors_file_name), found.tensors);
        manifest = found;
      });
      if (newest) path = newest->path.string();
    });
    path = group_.broadcast(path);
    if (path.empty()) return std::nullopt;
    if (group_.size() > 1) {
      manifest = detail::parse_manifest(group_.broadcast(detail::encode_manifest(manifest, path)), path);
      detail::broadcast_tensors(group_, state.file);
    }
    state.objects = std::move(manifest.objects);
    try {
      restore(state, manifest.settings, settings);
    } catch (const OptionError& error) {
      detail::fail("Checkpointer: cannot resume from {}: {}", path, error.what());
    }
    return manifest.step;
  }

  static Safetensors read_checked(const detail::File& file, const detail::FileChecksum& expected) {
    detail::FileChecksum found;
    auto contents = detail::read_safetensors(
        file, [](const std::string&) { return true; },
        [&](const void* data, std::size_t size) { found.add(data, size); });
    detail::require_checksum(file, found, expected);
    return contents;
  }

  void restore(const detail::SavedState& state, const RunSettings& saved, const RunSettings& current) const {
    std::vector<std::string> warnings;
    detail::StateRegistry fitting;
    detail::SavedState before;
    detail::succeed_together(group_, [&] {
      compare(saved, current, warnings);
      fitting = registry_.check(state, options_.allow_changes, warnings);
      before = fitting.capture(/*copy_tensors=*/true);
    });
    try {
      detail::succeed_together(group_, [&] { fitting.restore(state, group_.device()); });
    } catch (...) {
      fitting.roll_back(before, group_.device());
      throw;
    }
    if (!group_.is_main()) return;
    for (const auto& warning : warnings) detail::warn("{}", warning);
  }

  void compare(const RunSettings& saved, const RunSettings& current,
               std::vector<std::string>& warnings) const {
    const auto& allowed = options_.allow_changes;
    const auto is_allowed = [&](const detail::SettingChange& change) {
      return std::find(allowed.begin(), allowed.end(), change.name) != allowed.end();
    };
    std::vector<std::string> problems;
    for (const auto& change : detail::changed_settings(saved.must_match, current.must_match)) {
      if (!is_allowed(change)) problems.push_back(change.describe());
    }
    detail::require(problems.empty(),
                    "{}; undo the change, name it in allow_changes, or use another directory",
                    detail::first_few(problems, "; "));
    for (const auto& change : detail::changed_settings(saved.affect_bits, current.affect_bits)) {
      if (is_allowed(change) || !change.saved || !change.current) continue;
      warnings.push_back(change.describe() + ", so the bits may differ from an unbroken run's");
    }
  }

  Group group_;
  CheckpointOptions options_;
  detail::StateRegistry registry_;
  RunSettings settings_;
  bool resumed_ = false;
  std::shared_ptr<detail::CheckpointStore> store_;  ///< On the main rank.
  std::future<void> writing_;
};

}  // namespace lockstep
