#pragma once

#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/locks.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/core/better.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <exception>
#include <filesystem>
#include <functional>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {

using ByteSink = std::function<void(const void* data, std::size_t size)>;
/// Passes the bytes of a file, piece by piece, to a sink.
using ByteSource = std::function<void(const ByteSink&)>;

/// A locked directory of checkpoints. A checkpoint is written under a hidden name and appears by one
/// rename, once it is on the disk; it disappears by one rename too.
class CheckpointStore {
 public:
  /// Called before each operation that changes the disk. What it throws is that operation's failure.
  using Observer = std::function<void(std::string_view action, const std::filesystem::path&)>;

  explicit CheckpointStore(const CheckpointOptions& options, Observer observer = {})
      : observer_(std::move(observer)),
        directory_(make_directories(options.directory)),
        lock_timeout_(options.lock_timeout),
        lock_(lock_for_job(directory_, lock_timeout_, signature_)),
        keep_(options.keep),
        keep_best_(options.keep_best) {
    // A survivor of an earlier job may still be saving.
    const auto writing = lock_for_writing(directory_, lock_timeout_);
    rehearse_save();
  }

  /// For a rank that is not the main one, after its job has failed. It holds no lock of its own.
  CheckpointStore(std::filesystem::path directory, std::string signature)
      : directory_(std::move(directory)),
        signature_(std::move(signature)),
        lock_(directory_ / job_lock_name) {}

  /// What the job's lock holds.
  const std::string& signature() const { return signature_; }

  /// Waits a while for the main rank to let go. False if it has never had this directory, or a later job has.
  bool follow_main(std::chrono::milliseconds timeout) {
    if (lock_.note() == signature_) lock_.acquire(timeout);
    // Survivors would all write at once, and remove each other's files.
    require<FileError>(lock_.error() == 0,
                       "the file system of {} has no locks, so only the main rank may save",
                       directory_.string());
    return lock_.note() == signature_;
  }

  /// The step that a resume would come to, or 0.
  std::int64_t newest_step() const {
    for (const auto& folder : checkpoint_folders(directory_)) {
      if (!damaged_.contains(folder.path)) return folder.step;
    }
    return 0;
  }

  /// For a rescue. Waits for another writer as long as its checkpoint grows, since that one may be frozen.
  LockFile follow_writer() {
    recreate_if_deleted();
    LockFile lock(directory_ / writer_lock_name);
    for (auto bytes = partial_bytes(); !lock.acquire(std::chrono::seconds(10));) {
      const auto before = std::exchange(bytes, partial_bytes());
      require<FileError>(bytes != before, "another process is writing to {}, and has added nothing for 10 s",
                         directory_.string());
    }
    return lock;
  }

  /// Throws unless the disk has room for a checkpoint of this size.
  void require_room(std::int64_t bytes) const {
    std::error_code error;
    const auto space = std::filesystem::space(directory_, error);
    // Some mounts give no sizes at all.
    require<FileError>(error || space.capacity == 0 || std::cmp_greater_equal(space.available, bytes),
                       "Checkpointer: {} has {} bytes free, and a checkpoint needs {} or more; make "
                       "room, or use another directory",
                       directory_.string(), space.available, bytes);
  }

  std::optional<CheckpointInfo> open_newest(const CheckpointOpener& open) {
    const auto folders = checkpoint_folders(directory_);
    auto newest = first_valid_checkpoint(folders, open);
    if (newest) damaged_.erase(newest->path);
    for (const auto& folder : folders) {
      if (folder.path == newest->path) break;
      damaged_.insert(folder.path);
    }
    return newest;
  }

  /// Returns once the checkpoint is durable. Whenever it fails, the newest checkpoint is a valid one.
  void save(Manifest manifest, const ByteSource& tensors) {
    recreate_if_deleted();
    const auto writing = lock_for_writing(directory_, lock_timeout_);
    const auto step = manifest.step;
    const auto [folder, replaced] = add(std::move(manifest), tensors);
    tidy([&] { apply_retention(step, replaced); });
    if (replaced) tidy([&] { drop_revision(folder, step); });
  }

  /// The same, after `follow_writer`, but evicts nothing. Returns the folder, and whether it is a revision.
  std::pair<std::filesystem::path, bool> add(Manifest manifest, const ByteSource& tensors) {
    const auto revision = take_over_step(manifest);
    const auto folder = directory_ / checkpoint_name(manifest.step, revision);
    remove_leftovers();
    const auto partial = hidden(folder);
    try {
      perform("create", partial, [&] { return ::mkdir(partial.c_str(), 0777); });
      manifest.tensors = write_durably(partial / tensors_file_name, tensors);
      const auto text = encode_manifest(manifest, (folder / manifest_file_name).string());
      write_durably(partial / manifest_file_name,
                    [&](const ByteSink& sink) { sink(text.data(), text.size()); });
      sync_directory(partial);
    } catch (const std::exception&) {
      remove_leftovers();
      throw;
    }
    try {
      rename(partial, folder);
    } catch (const FileError& error) {
      fail<FileError>("{}; that folder holds the whole checkpoint, so move it to {} before the next start",
                      error.what(), folder.string());
    }
    sync_directory(directory_);
    return {folder, revision > 0};
  }

 private:
  /// A checkpoint that holds a file of the user's. The more there are, the more rarely each is looked at
  /// again.
  struct Pinned {
    KnownCheckpoint checkpoint;
    std::int64_t known_until;
  };

  static constexpr std::string_view hidden_prefix = ".lockstep-partial-";

  /// Returns the absolute path, which survives a change of the working directory.
  static std::filesystem::path make_directories(const std::filesystem::path& given) {
    std::error_code error;
    auto directory = std::filesystem::absolute(given, error);
    std::error_code ignored;
    require(!has_manifest(directory) || !std::filesystem::exists(directory / tensors_file_name, ignored),
            "Checkpointer: the directory {} is itself a checkpoint; give the one that holds it, or use "
            "load_weights to start a new run from it",
            given.string());
    std::vector<std::filesystem::path> parents_of_new;
    for (auto path = directory; !error && !std::filesystem::exists(path, error); path = path.parent_path()) {
      parents_of_new.push_back(path.parent_path());
    }
    if (!error) std::filesystem::create_directories(directory, error);
    if (error) fail_on_file("create the directory", given, error.value());
    for (const auto& parent : parents_of_new) File(parent, File::Mode::directory).sync();
    return directory;
  }

  /// Makes and renames a folder as a save does, which mounted object stores cannot. A full disk does not
  /// prevent a resume.
  void rehearse_save() {
    const auto first = hidden(directory_ / "trial");
    const auto second = hidden(directory_ / "trial-renamed");
    remove_leftovers();
    try {
      perform("create", first, [&] { return ::mkdir(first.c_str(), 0777); });
      write_durably(first / manifest_file_name, [](const ByteSink&) {});
      rename(first, second);
    } catch (const SystemError& error) {
      remove_leftovers();
      const bool full = error.code() == ENOSPC || error.code() == EDQUOT;
      require<FileError>(full && !checkpoint_folders(directory_).empty(),
                         "Checkpointer: {} cannot hold checkpoints: {}; use a file system with free space "
                         "that can rename folders",
                         directory_.string(), error.what());
      warn("Checkpointer: {}; make room before the next save", error.what());
    }
    remove_leftovers();
  }

  void recreate_if_deleted() {
    std::error_code error;
    if (std::filesystem::exists(directory_, error) && !lock_.is_deleted()) return;
    warn("Checkpointer: {} was deleted or emptied during the run, and is made again", directory_.string());
    lock_ = lock_for_job(make_directories(directory_), lock_timeout_, signature_);
    damaged_.clear();
  }

  /// The revision that outranks the step's earlier saves. The manifest keeps their score if it has none.
  std::int64_t take_over_step(Manifest& manifest) const {
    for (const auto& folder : checkpoint_folders(directory_)) {
      const bool damaged = damaged_.contains(folder.path);
      require<UsageError>(
          folder.step <= manifest.step || damaged,
          "Checkpointer: cannot save step {}, since {} is later and would be resumed instead; "
          "call resume() first, or use another directory",
          manifest.step, folder.path.string());
      if (folder.step != manifest.step) continue;
      const auto earlier = manifest.score || damaged ? std::nullopt : describe_checkpoint(folder);
      if (earlier) manifest.score = earlier->score;
      return folder.revision + 1;
    }
    return 0;
  }

  void apply_retention(std::int64_t step, bool replaced) {
    const auto folders = checkpoint_folders(directory_);
    if (!replaced && damaged_.empty() && std::ssize(folders) <= keep_)
      return;  // Spares reading the manifests.
    std::vector<KnownCheckpoint> sound;
    std::vector<KnownCheckpoint> unwanted;
    ++retentions_;
    std::erase_if(pinned_, [&](const auto& each) { return each.second.known_until < retentions_; });
    for (const auto& folder : folders) {
      std::optional<KnownCheckpoint> checkpoint;
      if (const auto pinned = pinned_.find(folder.path); pinned != pinned_.end()) {
        checkpoint = pinned->second.checkpoint;
      } else if (folder.step <= step) {
        tidy([&] { checkpoint = describe_checkpoint(folder); });
      }
      if (!checkpoint) continue;
      if (damaged_.contains(folder.path) || (!sound.empty() && sound.back().step == folder.step)) {
        unwanted.push_back(std::move(*checkpoint));
      } else {
        sound.push_back(std::move(*checkpoint));
      }
    }
    const auto kept = steps_to_keep(sound, keep_, keep_best_);
    for (const auto& checkpoint : sound) {
      if (!kept.contains(checkpoint.step)) unwanted.push_back(checkpoint);
    }
    for (const auto& checkpoint : unwanted) {
      const auto& folder = checkpoint.path;
      if (pinned_.contains(folder)) continue;
      if (!holds_only_our_files(folder)) {
        pinned_.emplace(folder, Pinned{checkpoint, retentions_ + std::ssize(pinned_) / 8});
        continue;
      }
      rename(folder, hidden(folder));
      remove(hidden(folder));
    }
  }

  void drop_revision(const std::filesystem::path& folder, std::int64_t step) {
    const auto folders = checkpoint_folders(directory_);
    const auto same_step = [&](const CheckpointFolder& other) { return other.step == step; };
    if (std::count_if(folders.begin(), folders.end(), same_step) > 1) return;
    rename(folder, directory_ / checkpoint_name(step));
    sync_directory(directory_);
  }

  static bool holds_only_our_files(const std::filesystem::path& folder) {
    if (!std::filesystem::is_directory(std::filesystem::symlink_status(folder))) return false;
    for (const auto& path : directory_entries(folder)) {
      if (path.filename() != manifest_file_name && path.filename() != tensors_file_name) return false;
    }
    return true;
  }

  static std::filesystem::path hidden(const std::filesystem::path& folder) {
    return folder.parent_path() / (std::string(hidden_prefix) + folder.filename().string());
  }

  std::uintmax_t partial_bytes() const {
    std::uintmax_t bytes = 0;
    std::error_code absent;
    for (const auto& path : directory_entries(directory_)) {
      if (path.filename().string().starts_with(hidden_prefix))
        bytes += std::filesystem::file_size(path / tensors_file_name, absent);
    }
    return bytes;
  }

  void remove_leftovers() const {
    tidy([&] {
      for (const auto& path : directory_entries(directory_)) {
        if (path.filename().string().starts_with(hidden_prefix) && holds_only_our_files(path)) remove(path);
      }
    });
  }

  /// Tidying up that fails costs space, but no checkpoint.
  static void tidy(const std::function<void()>& work) {
    try {
      work();
    } catch (const std::exception& error) {
      warn("Checkpointer: could not tidy up: {}", error.what());
    }
  }

  FileChecksum write_durably(const std::filesystem::path& path, const ByteSource& source) const {
    announce("create", path);
    File file(path, File::Mode::write);
    FileChecksum checksum;
    source([&](const void* data, std::size_t size) {
      announce("write", path);
      checksum.add(data, size);
      file.write_all(data, size);
    });
    announce("sync", path);
    file.sync();
    return checksum;
  }

  void sync_directory(const std::filesystem::path& path) const {
    announce("sync", path);
    File(path, File::Mode::directory).sync();
  }

  void rename(const std::filesystem::path& from, const std::filesystem::path& to) {
    perform("rename", from, [&] { return std::rename(from.c_str(), to.c_str()); });
    damaged_.erase(from);
    damaged_.erase(to);
  }

  void remove(const std::filesystem::path& folder) const {
    for (const auto* name : {tensors_file_name, manifest_file_name}) {
      const auto path = folder / name;
      perform("remove", path, [&] { return ::unlink(path.c_str()) == 0 || errno == ENOENT ? 0 : -1; });
    }
    perform("remove", folder, [&] { return ::rmdir(folder.c_str()); });
  }

  void announce(std::string_view action, const std::filesystem::path& path) const {
    if (observer_) observer_(action, path);
  }

  template <class SystemCall>
  void perform(std::string_view action, const std::filesystem::path& path, const SystemCall& call) const {
    announce(action, path);
    if (call() != 0) fail_on_file(action, path, errno);
  }

  Observer observer_;
  std::filesystem::path directory_;
  std::chrono::milliseconds lock_timeout_ = CheckpointOptions().lock_timeout;
  std::string signature_ = new_signature();
  LockFile lock_;
  int keep_ = 0;
  std::optional<Better> keep_best_;
  std::set<std::filesystem::path> damaged_;  ///< The checkpoints that a resume passed over.
  std::map<std::filesystem::path, Pinned> pinned_;
  std::int64_t retentions_ = 0;
};

}  // namespace lockstep::detail
