#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <algorithm>
#include <array>
#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <fstream>
#include <istream>
#include <optional>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>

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

/// A file of records, which a failed write leaves whole.
class RecordFile {
 public:
  explicit RecordFile(const std::filesystem::path& path)
      : file_(open_record_file(std::filesystem::absolute(path))) {}

  File& file() { return file_; }

  void append(std::string_view record) {
    if (torn_at_) file_.truncate(*torn_at_);
    torn_at_.reset();
    const auto size = file_.size();
    try {
      file_.write_all(record);
    } catch (const FileError&) {
      if (file_.size() > size) torn_at_ = size;
      throw;
    }
  }

  /// A file that was deleted is written again, from the copy that is still open.
  void sync() {
    if (file_.is_deleted()) recreate();
    file_.sync();
  }

 private:
  void recreate() {
    constexpr std::int64_t chunk = 1 << 20;
    auto fresh = open_record_file(file_.path());
    const auto size = fresh.size() == 0 ? torn_at_.value_or(file_.size()) : 0;
    for (std::int64_t at = 0; at < size; at += chunk)
      fresh.write_all(file_.read_at(at, static_cast<std::size_t>(std::min(chunk, size - at))));
    warn("Reporter: {} was deleted or replaced during the run, and is opened again", file_.path().string());
    file_ = std::move(fresh);
    torn_at_.reset();
  }

  File file_;
  std::optional<std::int64_t> torn_at_;
};

/// `path` followed by the first number that makes it new.
inline std::filesystem::path unused_name(const std::filesystem::path& path) {
  std::error_code error;
  for (int number = 1;; ++number) {
    std::filesystem::path name = path.string() + std::to_string(number);
    if (!std::filesystem::exists(name, error)) return name;
  }
}

/// As `std::getline`, but refuses a line that is longer than any record, before it is read whole.
inline bool read_record_line(std::istream& bytes, std::string& line, std::string_view who) {
  line.clear();
  for (std::array<char, 4096> piece;; bytes.clear()) {
    bytes.getline(piece.data(), piece.size());
    line.append(piece.data(), static_cast<std::size_t>(bytes.gcount() - (bytes.good() ? 1 : 0)));
    require<FileError>(std::ssize(line) <= max_json_bytes,
                       "{}: a line is longer than the limit of {} bytes; check the file", who,
                       max_json_bytes);
    if (bytes.rdstate() != std::ios::failbit || bytes.gcount() == 0)
      return !bytes.bad() && (bytes.good() || !line.empty());
  }
}

/// Finds how many bytes hold the whole records of the first `steps` steps. Nothing if the format is another.
using RecordScan = std::optional<std::int64_t> (*)(std::istream& bytes, std::int64_t steps);

/// The bytes that hold the first `steps` steps. Refuses a file of another format.
inline std::int64_t bytes_of_steps(const File& file, std::int64_t steps, RecordScan scan,
                                   std::string_view format) {
  if (file.size() == 0) return 0;  // Also a pipe or a terminal.
  std::ifstream bytes(file.path(), std::ios::binary);
  const auto kept = scan(bytes, steps);
  if (!bytes.is_open() || bytes.bad()) fail_on_file("read", file.path(), errno);
  require<FileError>(kept.has_value(),
                     "Reporter: {} holds something other than {} that lockstep wrote; remove it or choose "
                     "another path",
                     file.path().string(), format);
  return *kept;
}

inline bool holds_steps(const File& file, RecordScan scan, std::string_view format) {
  return bytes_of_steps(file, max_count, scan, format) > bytes_of_steps(file, 0, scan, format);
}

/// Cuts off the records after `steps_done`, and a torn one.
inline void drop_later_records(File& file, std::int64_t steps_done, RecordScan scan,
                               std::string_view format) {
  const auto kept = bytes_of_steps(file, steps_done, scan, format);
  if (kept >= file.size()) return;
  file.truncate(kept);
  file.sync();
}

}  // namespace lockstep::detail
