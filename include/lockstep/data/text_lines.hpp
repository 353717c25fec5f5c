#pragma once

#include <lockstep/data/detail/file_offsets.hpp>
#include <lockstep/data/paths.hpp>
#include <lockstep/plan/shards.hpp>

#include <cstdint>
#include <filesystem>
#include <map>
#include <memory>
#include <string>
#include <vector>

namespace lockstep {

struct TextLinesOptions {
  std::vector<std::string> extensions{".txt", ".jsonl"};  ///< The files to take from a directory.
  BlockShuffle shuffle{};
  std::int64_t cache_bytes = std::int64_t{256} << 20;  ///< Lines too long for it are read one at a time.
};

namespace detail {

class DataDigest;
class LineReader;
template <class Block>
class BlockCache;

}  // namespace detail

/// The lines of text files that are not blank, as UTF-8 strings with no line end. Opening reads the files
/// once, to count and check the lines; after that only the blocks being mixed are in memory.
class TextLines {
 public:
  explicit TextLines(const Paths& paths, const TextLinesOptions& options = {});

  std::int64_t size() const { return shards_.total(); }
  const Shards& shards() const { return shards_; }

  std::string get(std::int64_t index) const;

 private:
  using Block = std::vector<std::string>;

  struct TextFile {
    std::filesystem::path path;
    std::vector<detail::TextPosition> block_starts{};
    std::map<std::int64_t, detail::TextPosition> line_starts{};  ///< By row, in blocks too large to cache.
  };

  static detail::LineReader open(const std::filesystem::path& path, detail::TextPosition start);
  /// Finds a file's lines, adds them to the digest, and returns how many there are.
  static std::int64_t survey(TextFile& file, const TextLinesOptions& options, detail::DataDigest& digest);

  static Block read_lines(const TextFile& file, detail::TextPosition start, std::int64_t count);

  std::vector<TextFile> files_;
  Shards shards_;
  std::shared_ptr<detail::BlockCache<Block>> cache_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/data/text_lines_inl.hpp>
#endif
