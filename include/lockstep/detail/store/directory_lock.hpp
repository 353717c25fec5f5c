#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/require.hpp>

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
#include <string>
#include <thread>

namespace lockstep::detail {

/// Keeps other jobs out of a directory. The kernel drops the lock with the process, however that ends.
class DirectoryLock {
 public:
  DirectoryLock(const std::filesystem::path& directory, std::chrono::milliseconds timeout)
      : file_(directory / ".lockstep-lock", File::Mode::append) {
    const auto start = std::chrono::steady_clock::now();
    bool announced = false;
    while (::flock(file_.descriptor(), LOCK_EX | LOCK_NB) != 0) {
      // File systems with no locks answer with many codes, some of their own: Cray's with 524.
      if (errno != EWOULDBLOCK && errno != EINTR) {
        warn("the file system of {} has no locks (error {}), so a second job on it would go unnoticed",
             directory.string(), int{errno});
        return;
      }
      const auto waited =
          std::chrono::duration_cast<std::chrono::milliseconds>(std::chrono::steady_clock::now() - start);
      if (waited >= timeout) {
        fail<FileError>(
            "Checkpointer: {} is in use by another job ({}); stop that job, or use another directory",
            directory.string(), holder());
      }
      if (!announced && waited >= std::chrono::seconds(2)) {
        warn("waiting for another job ({}) to let go of {}", holder(), directory.string());
        announced = true;
      }
      std::this_thread::sleep_for(std::chrono::milliseconds(20));
    }
    sign();
  }

  bool is_deleted() const { return file_.is_deleted(); }

 private:
  void sign() {
    std::array<char, 256> host{};
    ::gethostname(host.data(), host.size() - 1);
    try {
      file_.truncate(0);
      file_.write_all(fmt::format("process {} on {}", ::getpid(), host.data()));
    } catch (const FileError&) {  // NOLINT(bugprone-empty-catch): a full disk must not prevent a resume.
    }
  }

  std::string holder() const {
    const auto size = std::min<std::int64_t>(file_.size(), 300);
    return size > 0 ? file_.read_at(0, static_cast<std::size_t>(size)) : "unknown process";
  }

  File file_;
};

}  // namespace lockstep::detail
