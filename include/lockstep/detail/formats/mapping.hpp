#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>

#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <filesystem>
#include <memory>

namespace lockstep::detail {

/// Maps some bytes of a file for as long as the pointer lives. No descriptor stays open.
inline std::shared_ptr<const char> map_bytes(const std::filesystem::path& path, Range bytes) {
  const File file(path);
  require<FileError>(bytes.end <= file.size(),
                     "{}: the file has {} bytes, but had {} or more when it was opened; leave data files as "
                     "they are during a run",
                     path.string(), file.size(), bytes.end);
  const auto before = bytes.begin % ::sysconf(_SC_PAGESIZE);
  const auto length = static_cast<std::size_t>(before + bytes.size());
  void* pages = ::mmap(nullptr, length, PROT_READ, MAP_SHARED, file.descriptor(), bytes.begin - before);
  if (pages == MAP_FAILED) fail_on_file("map", path, errno);
  // Only hints: read these bytes now, and none of their neighbours, which a shuffle does not want next.
  ::madvise(pages, length, MADV_RANDOM);
  ::madvise(pages, length, MADV_WILLNEED);
  return {static_cast<const char*>(pages) + before,
          [pages, length](const char*) { ::munmap(pages, length); }};
}

}  // namespace lockstep::detail
