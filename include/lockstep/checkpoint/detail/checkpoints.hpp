#pragma once

#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/json_reader.hpp>
#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/registry.hpp>
#include <lockstep/checkpoint/detail/remote_state.hpp>
#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/store.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/resume_changes.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/tensors.hpp>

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

/// The checkpoint that a resume has restored.
struct Resumed {
  std::int64_t step = 0;
  RunSettings settings{};
  bool has_branched = false;  ///< True if it came from `resume_from`.
};

/// Saves a registry's objects and restores them, for a `Checkpointer` or a `Run`. Its calls have the
/// contracts of the former's.
class Checkpoints {
 public:
  Checkpoints(Group group, CheckpointOptions options);
  Checkpoints(const Checkpoints&) = delete;
  Checkpoints& operator=(const Checkpoints&) = delete;
  ~Checkpoints();

  const Group& group() const { return group_; }
  bool enabled() const { return !options_.directory.empty(); }
  StateRegistry& registry() { return registry_; }

  std::optional<Resumed> resume(const RunSettings& settings);
  void save(std::int64_t step, std::optional<double> score);
  void wait();

 private:
  void on_main(const std::function<void()>& work) const;
  void finish_writing();
  std::optional<Resumed> restore_newest(const RunSettings& settings);
  void write(std::int64_t step, std::optional<double> score, DistributedState* others);
  void restore(StreamedState& streamed, const RunSettings& saved, const RunSettings& current) const;
  void require_room() const;
  void warn_of_unsaved_weights();
  void warn_of_unequal_ranks();

  Group group_;
  CheckpointOptions options_;
  StateRegistry registry_;
  RunSettings settings_;
  std::set<std::string> unequal_;  ///< Objects that were found to differ between ranks.
  bool warned_of_weights_ = false;
  std::shared_ptr<CheckpointStore> store_;  ///< Set on the main rank.
  std::future<void> writing_;
};

inline Checkpoints::Checkpoints(Group group, CheckpointOptions options)
    : group_(std::move(group)), options_(std::move(options)), registry_(options_.omit_frozen && enabled()) {
  require(options_.keep >= 1, "Checkpointer: keep is {}; give 1 or more", options_.keep);
  require_agreement(group_, {{"checkpoints", enabled() ? "on" : "off"},
                             {"resume_from", options_.resume_from.empty() ? "unset" : "set"},
                             {"allow_changes", fmt::format("{}", fmt::join(options_.allow_changes, ", "))}});
  if (!enabled()) return;
  const ActivityScope activity(group_, "checkpoint");
  on_main([&] {
    require_separate_branch(options_);
    store_ = std::make_shared<CheckpointStore>(options_);
  });
}

inline Checkpoints::~Checkpoints() {
  try {
    finish_writing();
  } catch (const std::exception& error) {
    warn("Checkpointer: the last save failed: {}", error.what());
  }
}

inline std::optional<Resumed> Checkpoints::resume(const RunSettings& settings) {
  for (const auto& list : setting_lists) require_distinct_names(settings.*list.member);
  if (!registry_.is_sealed()) registry_.note_start();
  auto resumed = enabled() || !options_.resume_from.empty() ? restore_newest(settings) : std::nullopt;
  settings_ = settings;
  registry_.seal();
  return resumed;
}

inline void Checkpoints::save(std::int64_t step, std::optional<double> score) {
  require(step >= 0, "Checkpointer: the step to save is {}; give 0 or more", step);
  if (!enabled()) return;
  const ActivityScope activity(group_, "checkpoint");
  require_sound_results(group_);
  warn_of_unsaved_weights();
  warn_of_unequal_ranks();
  if (!registry_.has_distributed_state()) return on_main([&] { write(step, score, nullptr); });
  DistributedState others(
      group_, [&] { return registry_.capture(/*copy_tensors=*/false, /*only_distributed=*/true); });
  others.on_main([&] { write(step, score, &others); });
}

inline void Checkpoints::write(std::int64_t step, std::optional<double> score, DistributedState* others) {
  finish_writing();
  auto state = registry_.capture(/*copy_tensors=*/options_.background);
  if (others != nullptr) others->add_to(state);
  if (others != nullptr && options_.background) std::exchange(others, nullptr)->fetch_all(state);
  auto task = [store = store_, state = std::move(state), others,
               manifest = Manifest{.step = step, .score = score, .settings = settings_}]() mutable {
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
    task();
  }
}

inline void Checkpoints::wait() {
  if (!enabled()) return;
  const ActivityScope activity(group_, "checkpoint");
  on_main([&] { finish_writing(); });
}

inline void Checkpoints::on_main(const std::function<void()>& work) const {
  succeed_together(group_, [&] {
    if (group_.is_main()) work();
  });
}

inline void Checkpoints::finish_writing() {
  if (writing_.valid()) writing_.get();
}

inline std::optional<Resumed> Checkpoints::restore_newest(const RunSettings& settings) {
  const ActivityScope activity(group_, "resume");
  Manifest manifest;
  std::optional<File> tensors;
  std::string path;
  bool has_branched = false;
  on_main([&] {
    finish_writing();
    const auto open = [&](const std::filesystem::path& folder, const Manifest& found) {
      verify_file(tensors.emplace(folder / tensors_file_name), found.tensors);
      parse_safetensors_header(read_safetensors_header(*tensors), tensors->size(), tensors->path().string());
      manifest = found;
      path = folder.string();
    };
    const bool has_own = store_ && store_->open_newest(open);
    if (store_ && !has_own) require_room();
    if (options_.resume_from.empty()) return;
    has_branched = !has_own;
    if (has_own) return note("resume_from is not used, since this run has come to {}", path);
    open_named_checkpoint(options_.resume_from, open);
  });
  path = group_.broadcast(path);
  if (path.empty()) return std::nullopt;
  if (group_.size() > 1) {
    manifest = parse_manifest(group_.broadcast(encode_manifest(manifest, path)), path);
  }
  StreamedState state(group_, std::move(manifest.objects), std::move(tensors));
  try {
    restore(state, manifest.settings, settings);
  } catch (const OptionError& error) {
    fail("Checkpointer: cannot resume from {}: {}", path, error.what());
  }
  return Resumed{manifest.step, std::move(manifest.settings), has_branched};
}

inline void Checkpoints::restore(StreamedState& streamed, const RunSettings& saved,
                                 const RunSettings& current) const {
  ResumeChanges changes(options_.allow_changes);
  succeed_together(group_, [&] {
    compare_settings(saved, current, changes);
    changes.throw_if_refused();
  });
  auto& state = streamed.state();
  StateRegistry fitting = registry_.check(state, streamed.reads(), changes);
  std::optional<Rollback> rollback;
  succeed_together(group_, [&] { rollback.emplace(fitting); });
  state.before_overwriting = std::bind_front(&Rollback::before_overwriting, &*rollback);
  try {
    fitting.restore(state, streamed.reads(), group_.device(), changes);
  } catch (...) {
    rollback->undo(group_.device());
    throw;
  }
  if (group_.is_main()) changes.report();
}

inline void Checkpoints::require_room() const {
  const auto needed =
      safetensors_header_of(registry_.capture(/*copy_tensors=*/false).file, "Checkpointer").data_bytes();
  std::error_code error;
  const auto space = std::filesystem::space(options_.directory, error);
  // Some mounts give no sizes at all.
  require<FileError>(error || space.capacity == 0 || std::cmp_greater_equal(space.available, needed),
                     "Checkpointer: {} has {} bytes free, and a checkpoint needs {} or more; make "
                     "room, or use another directory",
                     options_.directory.string(), space.available, needed);
}

inline void Checkpoints::warn_of_unsaved_weights() {
  const auto name = registry_.optimizer_without_module();
  if (name.empty() || !group_.is_main() || std::exchange(warned_of_weights_, true)) return;
  warn("Checkpointer: '{}' holds an optimizer's state, but not the weights; add the model too, alone", name);
}

inline void Checkpoints::warn_of_unequal_ranks() {
  if (group_.size() == 1) return;
  NamedTexts checksums;
  succeed_together(group_, [&] { checksums = registry_.checksums(); });
  const auto by_rank = all_gather_encoded(group_, checksums);
  if (!group_.is_main()) return;
  for (const auto& object : checksums) {
    std::vector<int> others;
    for (int rank = 1; rank < group_.size(); ++rank) {
      if (std::ranges::count(by_rank[rank], object) == 0) others.push_back(rank);
    }
    if (others.empty() || !unequal_.insert(object.first).second) continue;
    warn(
        "Checkpointer: '{}' differs between rank 0 and {}, and all will resume with rank 0's; gather or "
        "reduce it, so that it is equal on all ranks",
        object.first, describe_ranks(others));
  }
}

}  // namespace lockstep::detail
