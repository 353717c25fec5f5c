#pragma once

#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/json_state.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/module_state.hpp>
#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/detail/remote_state.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/store.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/model/model_ref.hpp>

#include <ATen/core/Tensor.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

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
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

/// What it takes to undo a restore. A weight is copied only once other values are about to replace it, so a
/// frozen base that the program has loaded costs nothing.
class Rollback {
 public:
  explicit Rollback(const StateRegistry& registry) : registry_(registry), before_(registry.snapshot()) {}
  Rollback(const Rollback&) = delete;
  Rollback& operator=(const Rollback&) = delete;

  void before_overwriting(const at::Tensor& weight, const at::Tensor& values) {
    const auto old = host_view_or_copy(weight);
    if (!have_same_bits(old, values))
      weights_.emplace_back(weight, empty_off_the_heap(old).copy_(old.detach()));
  }

  void undo(c10::Device device) const {
    for (auto entry = weights_.rbegin(); entry != weights_.rend(); ++entry)
      copy_into(entry->first, entry->second);
    registry_.roll_back(before_, device);
  }

 private:
  const StateRegistry& registry_;
  SavedState before_;
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_;
};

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
  require<FileError>(first_whole_checkpoint(checkpoint_folders(path), open).has_value(),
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

}  // namespace detail

LOCKSTEP_INLINE Checkpointer::Checkpointer(Group group, CheckpointOptions options)
    : group_(std::move(group)), options_(std::move(options)), registry_(options_.omit_frozen && enabled()) {
  detail::require(options_.keep >= 1, "Checkpointer: keep is {}; give 1 or more", options_.keep);
  detail::require_agreement(group_,
                            {{"checkpoints", enabled() ? "on" : "off"},
                             {"resume_from", options_.resume_from.empty() ? "unset" : "set"},
                             {"allow_changes", fmt::format("{}", fmt::join(options_.allow_changes, ", "))}});
  if (!enabled()) return;
  const detail::ActivityScope activity(group_, "checkpoint");
  on_main([&] {
    detail::require_separate_branch(options_);
    store_ = std::make_shared<detail::CheckpointStore>(options_);
  });
}

LOCKSTEP_INLINE Checkpointer::~Checkpointer() {
  try {
    finish_writing();
  } catch (const std::exception& error) {
    detail::warn("Checkpointer: the last save failed: {}", error.what());
  }
}

LOCKSTEP_INLINE void Checkpointer::add(const std::string& name, const ModelRef& model,
                                       const Optimizers& optimizers) {
  require_not_resumed(name);
  registry_.add(name, model, optimizers, group_);
}

LOCKSTEP_INLINE std::optional<std::int64_t> Checkpointer::resume(const RunSettings& settings) {
  for (const auto& list : detail::setting_lists) detail::require_distinct_names(settings.*list.member);
  if (!resumed_) registry_.note_start();
  const auto step = enabled() || !options_.resume_from.empty() ? restore_newest(settings) : std::nullopt;
  settings_ = settings;
  resumed_ = true;
  return step;
}

LOCKSTEP_INLINE void Checkpointer::save(std::int64_t step, std::optional<double> score) {
  detail::require(step >= 0, "Checkpointer: the step to save is {}; give 0 or more", step);
  if (!enabled()) return;
  const detail::ActivityScope activity(group_, "checkpoint");
  detail::require_sound_results(group_);
  warn_of_unsaved_weights();
  warn_of_unequal_ranks();
  if (!registry_.has_spread_state()) return on_main([&] { write(step, score, nullptr); });
  detail::SpreadState others(group_,
                             [&] { return registry_.capture(/*copy_tensors=*/false, /*only_spread=*/true); });
  others.on_main([&] { write(step, score, &others); });
}

LOCKSTEP_INLINE void Checkpointer::write(std::int64_t step, std::optional<double> score,
                                         detail::SpreadState* others) {
  finish_writing();
  auto state = registry_.capture(/*copy_tensors=*/options_.background);
  if (others != nullptr) others->add_to(state);
  if (others != nullptr && options_.background) std::exchange(others, nullptr)->fetch_all(state);
  auto task = [store = store_, state = std::move(state), others,
               manifest = detail::Manifest{.step = step, .score = score, .settings = settings_}]() mutable {
    // Moved out, so that the copy is freed as soon as it is written.
    const auto file = std::move(state.file);
    manifest.objects = std::move(state.objects);
    store->save(std::move(manifest), [&](const detail::ByteSink& sink) {
      if (others == nullptr) return detail::stream_safetensors(file, "Checkpointer", sink);
      detail::stream_safetensors(file, "Checkpointer", sink,
                                 [&](const std::string& name) { others->stream(name, sink); });
    });
  };
  if (options_.background) {
    writing_ = std::async(std::launch::async, std::move(task));
  } else {
    task();
  }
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
  std::optional<detail::File> tensors;
  std::string path;
  on_main([&] {
    finish_writing();
    const auto open = [&](const std::filesystem::path& folder, const detail::Manifest& found) {
      detail::verify_file(tensors.emplace(folder / detail::tensors_file_name), found.tensors);
      detail::parse_safetensors_header(detail::read_safetensors_header(*tensors), tensors->size(),
                                       tensors->path().string());
      manifest = found;
      path = folder.string();
    };
    const bool has_own = store_ && store_->open_newest(open);
    if (store_ && !has_own) require_room();
    if (options_.resume_from.empty()) return;
    has_branched_ = !has_own;
    if (has_own) return detail::note("resume_from is not used, since this run has come to {}", path);
    detail::open_named_checkpoint(options_.resume_from, open);
  });
  path = group_.broadcast(path);
  if (path.empty()) return std::nullopt;
  if (group_.size() > 1) {
    manifest = detail::parse_manifest(group_.broadcast(detail::encode_manifest(manifest, path)), path);
  }
  detail::StreamedState state(group_, std::move(manifest.objects), std::move(tensors));
  try {
    restore(state, manifest.settings, settings);
  } catch (const OptionError& error) {
    detail::fail("Checkpointer: cannot resume from {}: {}", path, error.what());
  }
  saved_settings_ = manifest.settings;
  return manifest.step;
}

LOCKSTEP_INLINE void Checkpointer::restore(detail::StreamedState& streamed, const RunSettings& saved,
                                           const RunSettings& current) const {
  detail::ResumeChanges changes(options_.allow_changes);
  detail::succeed_together(group_, [&] {
    detail::compare_settings(saved, current, changes);
    changes.throw_if_refused();
  });
  auto& state = streamed.state();
  detail::StateRegistry fitting = registry_.check(state, streamed.reads(), changes);
  std::optional<detail::Rollback> rollback;
  detail::succeed_together(group_, [&] { rollback.emplace(fitting); });
  state.before_overwriting = std::bind_front(&detail::Rollback::before_overwriting, &*rollback);
  try {
    fitting.restore(state, streamed.reads(), group_.device(), changes);
  } catch (...) {
    rollback->undo(group_.device());
    throw;
  }
  if (group_.is_main()) changes.tell();
}

LOCKSTEP_INLINE void Checkpointer::require_room() const {
  const auto needed =
      detail::safetensors_header_of(registry_.capture(/*copy_tensors=*/false).file, "Checkpointer")
          .data_bytes();
  std::error_code error;
  const auto space = std::filesystem::space(options_.directory, error);
  // Some mounts give no sizes at all.
  detail::require<FileError>(error || space.capacity == 0 || std::cmp_greater_equal(space.available, needed),
                             "Checkpointer: {} has {} bytes free, and a checkpoint needs {} or more; make "
                             "room, or use another directory",
                             options_.directory.string(), space.available, needed);
}

LOCKSTEP_INLINE void Checkpointer::warn_of_unsaved_weights() {
  const auto name = registry_.optimizer_without_module();
  if (name.empty() || !group_.is_main() || std::exchange(warned_of_weights_, true)) return;
  detail::warn("Checkpointer: '{}' holds an optimizer's state, but not the weights; add the model too, alone",
               name);
}

LOCKSTEP_INLINE void Checkpointer::warn_of_unequal_ranks() {
  if (group_.size() == 1) return;
  detail::NamedTexts checksums;
  detail::succeed_together(group_, [&] { checksums = registry_.checksums(); });
  // A line for each object, which its name opens.
  const auto line_of = [](const auto& object) {
    return fmt::format("\n{:?}{}\n", object.first, object.second);
  };
  std::string lines;
  for (const auto& object : checksums) lines += line_of(object);
  const auto by_rank = group_.all_gather(lines);
  if (!group_.is_main()) return;
  for (const auto& object : checksums) {
    std::vector<int> others;
    for (int rank = 1; rank < group_.size(); ++rank) {
      if (by_rank[rank].find(line_of(object)) == std::string::npos) others.push_back(rank);
    }
    if (others.empty() || !unequal_.insert(object.first).second) continue;
    detail::warn(
        "Checkpointer: '{}' differs between rank 0 and {}, and all will resume with rank 0's; gather or "
        "reduce it, so that it is equal on all ranks",
        object.first, detail::describe_ranks(others));
  }
}

}  // namespace lockstep
