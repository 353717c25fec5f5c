#pragma once

#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/json.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/broadcast_tensors.hpp>
#include <lockstep/detail/state/registry.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/store/folders.hpp>
#include <lockstep/detail/store/manifest.hpp>
#include <lockstep/detail/store/setting_changes.hpp>
#include <lockstep/detail/store/store.hpp>
#include <lockstep/detail/transport/agreement.hpp>
#include <lockstep/detail/transport/group_access.hpp>
#include <lockstep/detail/transport/together.hpp>
#include <lockstep/train/model_ref.hpp>
#include <lockstep/train/optimizers.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <filesystem>
#include <functional>
#include <future>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

namespace detail {

inline void require_distinct_names(const NamedTexts& settings) {
  std::set<std::string> names;
  for (const auto& [name, value] : settings) {
    require_utf8_name(name, "Checkpointer");
    require(names.insert(name).second, "Checkpointer: two settings are named '{}'; rename one", name);
  }
}

inline Safetensors read_checked(const File& file, const FileChecksum& expected) {
  FileChecksum found;
  auto contents = read_safetensors(
      file, [](const std::string&) { return true; },
      [&](const void* data, std::size_t size) { found.add(data, size); });
  require_checksum(file, found, expected);
  return contents;
}

/// Throws for a setting that must match, and warns of one that affects the bits.
inline void compare_settings(const RunSettings& saved, const RunSettings& current,
                             const std::vector<std::string>& allowed, std::vector<std::string>& warnings) {
  const auto is_allowed = [&](const SettingChange& change) {
    return std::find(allowed.begin(), allowed.end(), change.name) != allowed.end();
  };
  std::vector<std::string> problems;
  for (const auto& change : changed_settings(saved.must_match, current.must_match)) {
    if (!is_allowed(change)) problems.push_back(change.describe());
  }
  require(problems.empty(), "{}; undo the change, name it in allow_changes, or use another directory",
          first_few(problems, "; "));
  for (const auto& change : changed_settings(saved.affect_bits, current.affect_bits)) {
    if (is_allowed(change) || !change.saved || !change.current) continue;
    warnings.push_back(change.describe() + ", so the bits may differ from an unbroken run's");
  }
}

}  // namespace detail

LOCKSTEP_INLINE Checkpointer::Checkpointer(Group group, CheckpointOptions options)
    : group_(std::move(group)), options_(std::move(options)) {
  detail::require(options_.keep >= 1, "Checkpointer: keep is {}; give 1 or more", options_.keep);
  detail::require_agreement(group_, {{"checkpoints", enabled() ? "on" : "off"}});
  if (!enabled()) return;
  const detail::ActivityScope activity(group_, "checkpoint");
  on_main([&] { store_ = std::make_shared<detail::CheckpointStore>(options_); });
}

LOCKSTEP_INLINE Checkpointer::~Checkpointer() {
  try {
    finish_writing();
  } catch (const std::exception& error) {
    detail::warn("Checkpointer: the last save failed: {}", error.what());
  }
}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, ModelRef model,
                                       const Optimizers& optimizers) {
  require_not_resumed(name);
  registry_.add(name, *model, optimizers);
}

LOCKSTEP_INLINE std::optional<std::int64_t> Checkpointer::resume(const RunSettings& settings) {
  for (const auto* list : {&settings.must_match, &settings.affect_bits})
    detail::require_distinct_names(*list);
  const auto step = enabled() ? restore_newest(settings) : std::nullopt;
  settings_ = settings;
  resumed_ = true;
  return step;
}

LOCKSTEP_INLINE void Checkpointer::save(std::int64_t step, std::optional<double> score) {
  detail::require(step >= 0, "Checkpointer: the step to save is {}; give 0 or more", step);
  if (!enabled()) return;
  const detail::ActivityScope activity(group_, "checkpoint");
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

LOCKSTEP_INLINE void Checkpointer::wait() {
  if (!enabled()) return;
  const detail::ActivityScope activity(group_, "checkpoint");
  on_main([&] { finish_writing(); });
}

LOCKSTEP_INLINE void Checkpointer::on_main(const std::function<void()>& work) const {
  detail::succeed_together(group_, [&] {
    if (group_.is_main()) work();
  });
}

LOCKSTEP_INLINE void Checkpointer::finish_writing() {
  if (writing_.valid()) writing_.get();
}

LOCKSTEP_INLINE void Checkpointer::require_not_resumed(const std::string& name) const {
  detail::require<UsageError>(
      !resumed_, "Checkpointer: '{}' is added after the resume, so it would not be restored; add it before",
      name);
}

LOCKSTEP_INLINE std::optional<std::int64_t> Checkpointer::restore_newest(const RunSettings& settings) {
  const detail::ActivityScope activity(group_, "resume");
  detail::Manifest manifest;
  detail::SavedState state;
  std::string path;
  on_main([&] {
    finish_writing();
    const auto newest = store_->open_newest([&](const std::filesystem::path& folder, const auto& found) {
      state.file = detail::read_checked(detail::File(folder / detail::tensors_file_name), found.tensors);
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

LOCKSTEP_INLINE void Checkpointer::restore(const detail::SavedState& state, const RunSettings& saved,
                                           const RunSettings& current) const {
  std::vector<std::string> warnings;
  detail::StateRegistry fitting;
  detail::SavedState before;
  detail::succeed_together(group_, [&] {
    detail::compare_settings(saved, current, options_.allow_changes, warnings);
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

}  // namespace lockstep
