#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/detail/data_digest.hpp>
#include <lockstep/data/detail/file_selection.hpp>
#include <lockstep/data/detail/line_reader.hpp>
#include <lockstep/data/text_lines.hpp>

#include <algorithm>
#include <cstddef>
#include <filesystem>
#include <string_view>
#include <utility>

namespace lockstep {
namespace detail {

/// A text file, cut into short stretches of whole lines. A line costs one read of its stretch in any order,
/// and the system's cache keeps those that are being mixed.
struct IndexedText {
  struct Stretch {
    std::int64_t row;
    std::int64_t byte;
  };

  std::filesystem::path path;
  TextFormat format;
  std::vector<Stretch> stretches;  ///< The last is empty, and marks the end.

  /// Reads and checks the whole file, and adds its lines to the digest.
  IndexedText(std::filesystem::path file_path, std::int64_t stretch_bytes, DataDigest& digest)
      : path(std::move(file_path)) {
    constexpr std::int64_t chunk_bytes = 1 << 18, stretch_rows = 128;
    const File file(path);
    std::string chunk;
    const auto read = [&, size = file.size()](std::int64_t offset) -> std::string_view {
      return chunk = file.read_at(
                 offset, static_cast<std::size_t>(std::clamp<std::int64_t>(size - offset, 0, chunk_bytes)));
    };
    format = TextFormat(read(0));
    LineReader reader(read, format, path.string());
    std::int64_t row = 0, end = 0;
    for (std::string line; reader.next(line); ++row) {
      digest.add(line.data(), line.size());
      end = reader.bytes_read();
      if (row == 0 || row - stretches.back().row == stretch_rows ||
          end - stretches.back().byte > stretch_bytes)
        stretches.push_back({row, reader.line_start().byte});
    }
    stretches.push_back({row, end});
    stretches.shrink_to_fit();
  }

  std::string line(std::int64_t row) const {
    const auto next = std::ranges::upper_bound(stretches, row, {}, &Stretch::row);
    auto text = File(path).read_at(next[-1].byte, static_cast<std::size_t>(next->byte - next[-1].byte));
    if (format.encoding != Encoding::utf8) text = decode_text(text, format.encoding).utf8;
    auto left = row - next[-1].row;
    for (std::string_view rest = text; !rest.empty();) {
      const auto length = std::min(rest.find(format.line_end), rest.size() - 1) + 1;
      if (const auto found = content_of(rest.substr(0, length)); !found.empty() && left-- == 0)
        return std::string(found);
      rest.remove_prefix(length);
    }
    fail<FileError>("{}: lines after byte {} have gone; leave data files as they are during a run",
                    path.string(), next[-1].byte);
  }
};

}  // namespace detail

LOCKSTEP_INLINE TextLines::TextLines(const Paths& paths, const TextLinesOptions& options) {
  const detail::FileSelection selection(paths, options.extensions);
  const auto stretch_bytes = std::min(options.cache_bytes, TextLinesOptions().cache_bytes);
  detail::DataDigest digest;
  std::vector<std::int64_t> sizes;
  for (const auto& path : selection.taken()) {
    files_.push_back(std::make_shared<const detail::IndexedText>(path, stretch_bytes, digest));
    sizes.push_back(files_.back()->stretches.back().row);
  }
  shards_ = Shards(sizes, options.shuffle, {digest.text(), selection.summary()});
  detail::require<FileError>(size() > 0, "TextLines: {} holds only blank lines, or none", selection.places());
}

LOCKSTEP_INLINE std::string TextLines::get(std::int64_t index) const {
  const auto [shard, row] = shards_.locate(index);
  return files_[static_cast<std::size_t>(shard)]->line(row);
}

}  // namespace lockstep
