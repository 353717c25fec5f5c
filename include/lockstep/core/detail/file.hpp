#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <fcntl.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <random>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A system call failed, which says nothing about what a file holds.
class SystemError : public FileError {
 public:
  SystemError(const std::string& message, int code) : FileError(message), code_(code) {}

  int code() const { return code_; }

 private:
  int code_;
};

/// Throws "cannot <action> <path>: <reason>".
[[noreturn]] inline void fail_on_file(std::string_view action, const std::filesystem::path& path, int code) {
  throw SystemError(fmt::format("cannot {} {}: {}", action, printable(path.string()),
                                std::generic_category().message(code)),
                    code);
}

/// An open file. Every failure is a FileError that names the path. Several threads may read at once.
class File {
 public:
  enum class Mode {
    read,       ///< A regular file that exists.
    write,      ///< Created, or emptied.
    append,     ///< Created if missing. Can be read and truncated too; writes go to the end.
    directory,  ///< For sync(), which makes the directory's entries durable.
  };

  explicit File(std::filesystem::path path, Mode mode = Mode::read) : File(std::move(path), flags_for(mode)) {
    if (mode == Mode::read && !S_ISREG(status().st_mode)) {
      fail<FileError>("cannot read {}: it is not a regular file", path_.string());
    }
  }
  File(File&& other) noexcept
      : path_(std::move(other.path_)), descriptor_(std::exchange(other.descriptor_, -1)) {}
  File& operator=(File&& other) noexcept {
    path_.swap(other.path_);
    std::swap(descriptor_, other.descriptor_);
    return *this;
  }
  ~File() {
    if (descriptor_ >= 0) ::close(descriptor_);
  }

  const std::filesystem::path& path() const { return path_; }
  int descriptor() const { return descriptor_; }
  std::int64_t size() const { return status().st_size; }
  bool is_deleted() const {
    const auto found = status();
    return S_ISREG(found.st_mode) && found.st_nlink == 0;
  }

  /// Reads exactly `count` bytes; a file that ends sooner is an error.
  void read_at(std::int64_t offset, void* out, std::size_t count) const {
    auto* next = static_cast<char*>(out);
    while (count > 0) {
      const auto got = checked("read", [&] { return ::pread(descriptor_, next, count, offset); });
      if (got == 0) {
        fail<FileError>("cannot read {}: it has {} bytes, and {} more are expected at offset {}",
                        path_.string(), size(), count, offset);
      }
      next += got;
      offset += got;
      count -= static_cast<std::size_t>(got);
    }
  }
  std::string read_at(std::int64_t offset, std::size_t count) const {
    std::string bytes(count, '\0');
    read_at(offset, bytes.data(), count);
    return bytes;
  }

  void write_all(const void* data, std::size_t count) {
    const auto* next = static_cast<const char*>(data);
    while (count > 0) {
      const auto written = checked("write", [&] { return ::write(descriptor_, next, count); });
      next += written;
      count -= static_cast<std::size_t>(written);
    }
  }
  void write_all(std::string_view bytes) { write_all(bytes.data(), bytes.size()); }

  /// Returns once what was written is on the disk. Does nothing where that has no meaning, as for a pipe.
  void sync() {
    checked("sync", [&] { return ::fsync(descriptor_) == 0 || errno == EINVAL ? 0 : -1; });
  }

  void truncate(std::int64_t size) {
    checked("truncate", [&] { return ::ftruncate(descriptor_, size); });
  }

 private:
  File(std::filesystem::path path, int flags) : path_(std::move(path)) {
    descriptor_ = static_cast<int>(checked("open", [&] { return ::open(path_.c_str(), flags, 0666); }));
  }

  static int flags_for(Mode mode) {
    // O_NONBLOCK keeps a named pipe from blocking the open; it has no effect on a regular file.
    constexpr int flags[] = {O_RDONLY | O_NONBLOCK, O_WRONLY | O_CREAT | O_TRUNC, O_RDWR | O_CREAT | O_APPEND,
                             O_RDONLY | O_DIRECTORY};
    return flags[static_cast<int>(mode)] | O_CLOEXEC;
  }

  /// Repeats a system call that a signal interrupts.
  template <class Call>
  std::int64_t checked(std::string_view action, const Call& call) const {
    while (true) {
      const std::int64_t result = call();
      if (result >= 0) return result;
      if (errno != EINTR) fail_on_file(action, path_, errno);
    }
  }

  struct stat status() const {
    struct stat result{};
    checked("examine", [&] { return ::fstat(descriptor_, &result); });
    return result;
  }

  std::filesystem::path path_;
  int descriptor_ = -1;
};

/// Compares ASCII letters without regard to case or locale.
inline bool has_extension(const std::filesystem::path& path, const std::vector<std::string>& extensions) {
  const auto lower = [](std::string text) {
    for (char& c : text) c = c >= 'A' && c <= 'Z' ? static_cast<char>(c - 'A' + 'a') : c;
    return text;
  };
  const auto name = lower(path.filename().string());
  return std::any_of(extensions.begin(), extensions.end(), [&](const std::string& extension) {
    return name.ends_with(lower(extension.starts_with('.') ? extension : '.' + extension));
  });
}

/// Where a file is written before it is renamed to `path`.
inline std::filesystem::path partial_path(std::filesystem::path path) {
  return path += fmt::format(".partial-{:08x}", std::random_device()());
}

/// Throws a FileError unless a file could be made at `path`, with its folders. Leaves nothing behind.
inline void require_writable(const std::filesystem::path& path) {
  std::error_code error;
  auto missing = std::filesystem::absolute(path, error);
  require<FileError>(
      !std::filesystem::exists(missing, error) || std::filesystem::is_regular_file(missing, error),
      "cannot write {}: it is not a regular file", path.string());
  while (missing.has_relative_path() && !std::filesystem::exists(missing.parent_path(), error))
    missing = missing.parent_path();
  try {
    ::unlink(File(partial_path(missing), File::Mode::write).path().c_str());
  } catch (const SystemError& failure) {
    fail_on_file("write", path, failure.code());
  }
}

/// Maps some bytes of a file for as long as the pointer lives. No descriptor stays open.
inline std::shared_ptr<const char> map_bytes(const std::filesystem::path& path, Range bytes) {
  const File file(path);
  require<FileError>(bytes.end <= file.size(),
                     "{}: the file has {} bytes, but had {} or more when it was opened; leave data files as "
                     "they are during a run",
                     path.string(), file.size(), bytes.end);
  const auto before = bytes.begin % ::sysconf(_SC_PAGESIZE);
  const auto length = static_cast<std::size_t>(before + bytes.size());
  // Nothing writes, so the pages are shared all the same. FUSE with direct I/O refuses MAP_SHARED.
  void* pages = ::mmap(nullptr, length, PROT_READ, MAP_PRIVATE, file.descriptor(), bytes.begin - before);
  if (pages == MAP_FAILED) fail_on_file("map", path, errno);
  // Only hints: read these bytes now, and none of their neighbours, which a shuffle does not want next.
  ::madvise(pages, length, MADV_RANDOM);
  ::madvise(pages, length, MADV_WILLNEED);
  return {static_cast<const char*>(pages) + before,
          [pages, length](const char*) { ::munmap(pages, length); }};
}

}  // namespace lockstep::detail
