#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/text_lines.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/line_reader.hpp>
#include <lockstep/detail/formats/text_position.hpp>
#include <lockstep/detail/loading/block_cache.hpp>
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

LOCKSTEP_INLINE TextLines::TextLines(const std::filesystem::path& path, const TextLinesOptions& options)
    : shards_({}, options.shuffle), cache_(std::make_shared<detail::BlockCache<Block>>()) {
  std::vector<std::int64_t> sizes;
  std::string line;
  for (auto& name : list_files(path, options.extensions)) {
    auto reader = open(name, {});
    auto& file = files_.emplace_back(TextFile{std::move(name)});
    auto& lines = sizes.emplace_back(0);
    for (; reader.next(line); ++lines) {
      if (lines % options.shuffle.block_size == 0) file.block_starts.push_back(reader.line_start());
    }
  }
  shards_ = Shards(sizes, options.shuffle);
  detail::require<FileError>(size() > 0, "TextLines: {} holds only blank lines, or none", path.string());
}

LOCKSTEP_INLINE std::string TextLines::get(std::int64_t index) const {
  const auto [block, row] = cache_->find(shards_, index, [&](std::int64_t shard, detail::Range rows) {
    return read_block(files_[static_cast<std::size_t>(shard)], rows);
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
  return {std::move(read_chunk), detail::detect_encoding(read(0, 2)), path.string(), start};
}

LOCKSTEP_INLINE TextLines::Block TextLines::read_block(const TextFile& file, detail::Range rows) const {
  const auto start = file.block_starts[static_cast<std::size_t>(rows.begin / shards_.shuffle().block_size)];
  auto reader = open(file.path, start);
  Block lines(static_cast<std::size_t>(rows.size()));
  for (auto& line : lines) {
    if (!reader.next(line)) {
      detail::fail<FileError>("{}: lines after line {} have gone; leave data files as they are during a run",
                              file.path.string(), start.line);
    }
  }
  return lines;
}

}  // namespace lockstep
