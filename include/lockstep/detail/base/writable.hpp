#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/require.hpp>

#include <fmt/format.h>
#include <unistd.h>

#include <filesystem>
#include <random>
#include <system_error>

namespace lockstep::detail {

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

}  // namespace lockstep::detail
