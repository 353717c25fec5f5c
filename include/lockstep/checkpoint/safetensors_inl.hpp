#pragma once

#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/safetensors.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdio>
#include <filesystem>
#include <string>
#include <system_error>

namespace lockstep {

LOCKSTEP_INLINE void save_safetensors(const Safetensors& contents, const std::filesystem::path& path) {
  namespace fs = std::filesystem;
  std::error_code error;
  auto target = fs::absolute(path, error);
  if (!error) target = fs::weakly_canonical(target, error);
  if (!error) fs::create_directories(target.parent_path(), error);
  if (error) detail::fail_on_file("write", path, error.value());
  detail::require<FileError>(!fs::exists(target, error) || fs::is_regular_file(target, error),
                             "cannot write {}: it is not a regular file", path.string());
  const auto partial = detail::partial_path(target);
  try {
    detail::File file(partial, detail::File::Mode::write);
    if (const auto old = fs::status(target, error); fs::exists(old))
      fs::permissions(partial, old.permissions(), error);
    detail::stream_safetensors(contents, path.string(),
                               [&](const void* data, std::size_t size) { file.write_all(data, size); });
    file.sync();
    if (std::rename(partial.c_str(), target.c_str()) != 0) detail::fail_on_file("write", path, errno);
  } catch (...) {
    ::unlink(partial.c_str());
    throw;
  }
  detail::File(target.parent_path(), detail::File::Mode::directory).sync();
}

LOCKSTEP_INLINE Safetensors load_safetensors(const std::filesystem::path& path) {
  return detail::read_safetensors(detail::File(path), [](const std::string&) { return true; });
}

}  // namespace lockstep
