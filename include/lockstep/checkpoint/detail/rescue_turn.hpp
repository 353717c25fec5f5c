#pragma once

#include <lockstep/checkpoint/detail/locks.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/store.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>

namespace lockstep::detail {

/// For a rank that is not the main one, after its job has failed. Waits for the main rank to go first.
/// Throws unless this rank sees the directory in which that one has left `signature`.
inline std::shared_ptr<CheckpointStore> store_after_main(const std::filesystem::path& directory,
                                                         const std::string& signature) {
  std::shared_ptr<CheckpointStore> store;
  if (std::filesystem::exists(directory / job_lock_name))
    store = std::make_shared<CheckpointStore>(directory, signature);
  // A main rank that is stuck is ended by its watchdog within this time. One that is frozen keeps its lock.
  require<FileError>(store && store->follow_main(std::chrono::seconds(5)),
                     "on its host, {} is not this job's directory; use one that all hosts share",
                     directory.string());
  return store;
}

/// A rank's turn to write after a failure. Making one waits for those of other ranks.
class RescueTurn {
 public:
  explicit RescueTurn(std::shared_ptr<CheckpointStore> store)
      : store_(std::move(store)), writing_(store_->follow_writer()), newest_(store_->newest_step()) {}

  /// The step of the newest checkpoint, or 0.
  std::int64_t newest() const { return newest_; }

  /// Evicts nothing.
  void save(Manifest manifest, const ByteSource& tensors) const { store_->add(std::move(manifest), tensors); }

  /// False if a rank of this job has said the same in its turn.
  bool is_first_to_tell(const std::string& news) {
    const auto note = store_->signature() + '\n' + news;
    if (writing_.note() == note) return false;
    writing_.set_note(note);
    return true;
  }

 private:
  std::shared_ptr<CheckpointStore> store_;
  LockFile writing_;
  std::int64_t newest_;
};

}  // namespace lockstep::detail
