#pragma once

#include <lockstep/data/detail/file_offsets.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/data/paths.hpp>
#include <lockstep/plan/shards.hpp>

#include <ATen/core/Tensor.h>

#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

struct TokenFilesOptions {
  std::int64_t context = 0;  ///< Required. A sample has one token more, for the last target.
  /// For files that do not name their own type. Left out: 16 bits, and a file that looks wider is refused.
  std::optional<RawTokens> raw{};
  std::optional<std::int64_t> vocabulary{};  ///< If given, a token that is not below it is an error.
  std::vector<std::string> extensions{".bin", ".npy"};  ///< The files to take from a directory.
  BlockShuffle shuffle{};
};

namespace detail {

template <class Block>
class BlockCache;
class DataDigest;

}  // namespace detail

/// Windows of `context + 1` tokens, `context` apart, from memory-mapped files. No window spans two files.
/// Only the blocks being mixed are mapped, so memory does not grow with the files. Copies share them.
class TokenFiles {
 public:
  TokenFiles(const Paths& paths, TokenFilesOptions options);

  std::int64_t size() const { return shards_.total(); }
  const Shards& shards() const { return shards_; }

  /// int64, [indices, context + 1].
  at::Tensor get_batch(std::span<const std::int64_t> indices) const;

 private:
  struct TokenFile {
    std::filesystem::path path;
    detail::TokenFormat format;

    std::int64_t byte_of(std::int64_t token) const { return format.offset + token * format.width; }
  };

  struct Block {
    std::shared_ptr<const char> bytes;
    std::size_t file = 0;
    std::int64_t first_token = 0;
  };

  /// Checks a file, and adds its first, middle and last tokens to the digest.
  TokenFile open(const std::filesystem::path& path, detail::DataDigest& digest) const;

  void require_in_vocabulary(const TokenFile& file, std::int64_t first_token,
                             std::span<const std::int64_t> tokens) const;
  void read_window(std::int64_t index, std::span<std::int64_t> out) const;

  TokenFilesOptions options_;
  std::vector<TokenFile> files_;
  Shards shards_;
  std::shared_ptr<detail::BlockCache<Block>> cache_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/data/token_files_inl.hpp>
#endif
