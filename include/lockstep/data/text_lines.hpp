#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/file.hpp>
#include <lockstep/data/block_cache.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/line_reader.hpp>
#include <lockstep/data/shards.hpp>

#include <algorithm>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

struct TextLinesOptions {
  std::vector<std::string> extensions{".txt", ".jsonl"};  ///< Of the files to take from a directory.
  BlockShuffle shuffle{};
};

/// The lines of text files that are not blank, as UTF-8 strings with no line end. Opening reads the files
/// once, to count and check the lines; after that only the blocks being mixed are in memory.
class TextLines {
 public:
  /// A file, or a directory of them.
  explicit TextLines(const std::filesystem::path& path, const TextLinesOptions& options = {}) {
    detail::validate(options.shuffle);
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

  std::int64_t size() const { return shards_.total(); }
  const Shards& shards() const { return shards_; }

  std::string get(std::int64_t index) const {
    const auto [block, row] = cache_->find(shards_, index, [&](std::int64_t shard, detail::Range rows) {
      return read_block(files_[static_cast<std::size_t>(shard)], rows);
    });
    return (*block)[static_cast<std::size_t>(row)];
  }

 private:
  using Block = std::vector<std::string>;

  struct TextFile {
    std::filesystem::path path;
    std::vector<detail::TextPlace> block_starts{};
  };

  static detail::LineReader open(const std::filesystem::path& path, detail::TextPlace start) {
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

  Block read_block(const TextFile& file, detail::Range rows) const {
    const auto start = file.block_starts[static_cast<std::size_t>(rows.begin / shards_.shuffle().block_size)];
    auto reader = open(file.path, start);
    Block lines(static_cast<std::size_t>(rows.size()));
    for (auto& line : lines) {
      if (!reader.next(line)) {
        detail::fail<FileError>(
            "{}: lines after line {} have gone; leave data files as they are during a run",
            file.path.string(), start.line);
      }
    }
    return lines;
  }

  std::vector<TextFile> files_;
  Shards shards_;
  std::shared_ptr<detail::BlockCache<Block>> cache_ = std::make_shared<detail::BlockCache<Block>>();
};

}  // namespace lockstep
