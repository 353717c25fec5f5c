#pragma once

#include <lockstep/data/paths.hpp>
#include <lockstep/plan/shards.hpp>

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace lockstep {

struct TextLinesOptions {
  std::vector<std::string> extensions{".txt", ".jsonl"};  ///< The files to take from a directory.
  BlockShuffle shuffle{};
  /// The most text that is read to find one line. Less makes the index larger; more than 8 KiB has no effect.
  std::int64_t cache_bytes = 8192;
};

namespace detail {

struct IndexedText;

}  // namespace detail

/// The lines of text files that are not blank, as UTF-8 strings with no line end. Opening reads the files
/// once, to count and check the lines; after that only an index is in memory, which copies share.
class TextLines {
 public:
  explicit TextLines(const Paths& paths, const TextLinesOptions& options = {});

  std::int64_t size() const { return shards_.total(); }
  const Shards& shards() const { return shards_; }

  std::string get(std::int64_t index) const;

 private:
  std::vector<std::shared_ptr<const detail::IndexedText>> files_;
  Shards shards_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/data/text_lines_inl.hpp>
#endif
