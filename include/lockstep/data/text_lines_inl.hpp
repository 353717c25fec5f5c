#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/block_cache.hpp>
#include <lockstep/data/detail/file_offsets.hpp>
#include <lockstep/data/detail/file_selection.hpp>
#include <lockstep/data/detail/line_reader.hpp>
#include <lockstep/data/paths.hpp>
#include <lockstep/data/text_lines.hpp>
#include <lockstep/plan/shards.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE TextLines::TextLines(const Paths& paths, const TextLinesOptions& options)
    : shards_({}, options.shuffle), cache_(std::make_shared<detail::BlockCache<Block>>()) {
  std::vector<std::int64_t> sizes;
  const detail::FileSelection selection(paths, options.extensions);
  detail::DataDigest digest;
  sizes.reserve(selection.taken().size());
  for (const auto& path : selection.taken())
    sizes.push_back(survey(files_.emplace_back(TextFile{path}), options, digest));
  shards_ = Shards(sizes, options.shuffle, {digest.text(), selection.summary()});
  detail::require<FileError>(size() > 0, "TextLines: {} holds only blank lines, or none", selection.places());
}

LOCKSTEP_INLINE std::int64_t TextLines::survey(TextFile& file, const TextLinesOptions& options,
                                               detail::DataDigest& digest) {
  auto reader = open(file.path, {});
  std::vector<detail::TextPosition> starts;  // Of this block's lines.
  std::int64_t block_bytes = 0;
  std::int64_t row = 0;
  for (std::string line; reader.next(line); ++row) {
    if (row % options.shuffle.block_size == 0) {
      file.block_starts.push_back(reader.line_start());
      starts.clear();
      block_bytes = 0;
    }
    digest.add(line.data(), line.size());
    starts.push_back(reader.line_start());
    block_bytes += std::ssize(line);
    if (detail::fits_cache(block_bytes, options.shuffle, options.cache_bytes)) continue;
    for (auto known = row; !starts.empty(); starts.pop_back())
      file.line_starts.emplace(known--, starts.back());
  }
  return row;
}

LOCKSTEP_INLINE std::string TextLines::get(std::int64_t index) const {
  const auto place = shards_.locate(index);
  const auto& file = files_[static_cast<std::size_t>(place.shard)];
  if (const auto start = file.line_starts.find(place.row); start != file.line_starts.end())
    return std::move(read_lines(file, start->second, 1).front());

  const auto [block, row] = cache_->find(shards_, index, [&](std::int64_t /*shard*/, detail::Range rows) {
    const auto start = file.block_starts[static_cast<std::size_t>(rows.begin / shards_.shuffle().block_size)];
    return read_lines(file, start, rows.size());
  });
  return (*block)[static_cast<std::size_t>(row)];
}

LOCKSTEP_INLINE detail::LineReader TextLines::open(const std::filesystem::path& path,
                                                   detail::TextPosition start) {
  const auto file = std::make_shared<detail::File>(path);
  const auto read = [file](std::int64_t offset, std::int64_t most) {
    const auto count = std::clamp<std::int64_t>(file->size() - offset, 0, most);
    return file->read_at(offset, static_cast<std::size_t>(count));
  };
  auto read_chunk = [read, chunk = std::string()](std::int64_t offset) mutable -> std::string_view {
    return chunk = read(offset, 1 << 16);
  };
  return {std::move(read_chunk), detail::declared_encoding(read(0, 2)), path.string(), start};
}

LOCKSTEP_INLINE TextLines::Block TextLines::read_lines(const TextFile& file, detail::TextPosition start,
                                                       std::int64_t count) {
  auto reader = open(file.path, start);
  Block lines(static_cast<std::size_t>(count));
  for (auto& line : lines) {
    if (!reader.next(line)) {
      detail::fail<FileError>("{}: lines after line {} have gone; leave data files as they are during a run",
                              file.path.string(), start.line);
    }
  }
  return lines;
}

}  // namespace lockstep
