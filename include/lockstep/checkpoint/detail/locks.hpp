// The locks on a directory of checkpoints. The kernel drops each with its process, however that ends.
#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <sys/file.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <chrono>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <random>
#include <string>
#include <string_view>
#include <thread>

namespace lockstep::detail {

/// Held by a job's main rank for as long as the job uses the directory.
inline constexpr const char* job_lock_name = ".lockstep-lock";

/// Held by whichever process changes the directory. After a failure, that may be any rank.
inline constexpr const char* writer_lock_name = ".lockstep-writer-lock";

/// A file to lock, which holds a short note.
class LockFile {
 public:
  explicit LockFile(const std::filesystem::path& path) : file_(path, File::Mode::append) {}

  /// False if another process still has the lock after `timeout`. True also where there are no locks.
  bool acquire(std::chrono::milliseconds timeout) {
    const auto deadline = std::chrono::steady_clock::now() + timeout;
    while (::flock(file_.descriptor(), LOCK_EX | LOCK_NB) != 0) {
      // File systems with no locks answer with many codes, some of their own: Cray's with 524.
      if (errno != EWOULDBLOCK && errno != EINTR) {
        error_ = errno;
        break;
      }
      if (std::chrono::steady_clock::now() >= deadline) return false;
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    return true;
  }

  /// 0 unless the file system has turned out to have no locks.
  int error() const { return error_; }
  bool is_deleted() const { return file_.is_deleted(); }

  std::string note() const {
    return file_.read_at(0, static_cast<std::size_t>(std::min<std::int64_t>(file_.size(), 400)));
  }

  void set_note(std::string_view note) {
    try {
      file_.truncate(0);
      file_.write_all(note);
    } catch (const FileError&) {  // NOLINT(bugprone-empty-catch): a full disk must not prevent a resume.
    }
  }

 private:
  File file_;
  int error_ = 0;
};

/// Names this process. The second line is new each time, since containers repeat the first.
inline std::string new_signature() {
  std::array<char, 256> host{};
  ::gethostname(host.data(), host.size() - 1);
  return fmt::format("process {} on {}\n{:08x}", ::getpid(), host.data(), std::random_device()());
}

/// Keeps other jobs out of a directory.
inline LockFile lock_for_job(const std::filesystem::path& directory, std::chrono::milliseconds timeout,
                             std::string_view signature) {
  LockFile lock(directory / job_lock_name);
  const auto holder = [&] {
    const auto note = lock.note();
    return note.empty() ? "unknown process" : note.substr(0, note.find('\n'));
  };
  const auto quiet = std::min<std::chrono::milliseconds>(timeout, std::chrono::seconds(2));
  if (!lock.acquire(quiet)) {
    if (timeout > quiet) warn("waiting for another job ({}) to let go of {}", holder(), directory.string());
    if (!lock.acquire(timeout - quiet)) {
      fail<FileError>(
          "Checkpointer: {} is in use by another job ({}); stop that job, or use another directory",
          directory.string(), holder());
    }
  }
  if (lock.error() != 0) {
    warn("the file system of {} has no locks (error {}), so a second job on it would go unnoticed",
         directory.string(), lock.error());
  }
  lock.set_note(signature);
  return lock;
}

inline LockFile lock_for_writing(const std::filesystem::path& directory, std::chrono::milliseconds timeout) {
  LockFile lock(directory / writer_lock_name);
  require<FileError>(lock.acquire(timeout),
                     "Checkpointer: another process has been writing to {} for over {:g} s; wait for it, or "
                     "raise lock_timeout",
                     directory.string(), std::chrono::duration<double>(timeout).count());
  return lock;
}

}  // namespace lockstep::detail
