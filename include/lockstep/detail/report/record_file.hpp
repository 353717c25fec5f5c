#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/require.hpp>

#include <cerrno>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <istream>
#include <optional>
#include <string_view>
#include <system_error>

namespace lockstep::detail {

/// Opens a file to append to, and makes the folders that lead to it.
inline File open_record_file(const std::filesystem::path& path) {
  if (path.has_parent_path()) {
    std::error_code error;
    std::filesystem::create_directories(path.parent_path(), error);
    if (error) fail_on_file("create the folder", path.parent_path(), error.value());
  }
  return File(path, File::Mode::append);
}

/// Finds how many bytes hold the whole records of the first `steps` steps. Nothing if the format is another.
using RecordScan = std::optional<std::int64_t> (*)(std::istream& bytes, std::int64_t steps);

/// Cuts off the records after `steps_done`, and a torn one. Leaves a file of another format as it is.
inline void drop_later_records(File& file, std::int64_t steps_done, RecordScan scan,
                               std::string_view format) {
  const auto size = file.size();
  if (size == 0) return;  // Also a pipe or a terminal.
  std::ifstream bytes(file.path(), std::ios::binary);
  const auto kept = scan(bytes, steps_done);
  if (!bytes.is_open() || bytes.bad()) fail_on_file("read", file.path(), errno);
  require<FileError>(kept.has_value(),
                     "Reporter: {} holds something other than {} that lockstep wrote; remove it or choose "
                     "another path",
                     file.path().string(), format);
  if (*kept >= size) return;
  file.truncate(*kept);
  file.sync();
}

}  // namespace lockstep::detail
