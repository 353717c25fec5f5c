#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/block_cache.hpp>
#include <lockstep/data/detail/data_digest.hpp>
#include <lockstep/data/detail/file_selection.hpp>
#include <lockstep/data/detail/npy.hpp>
#include <lockstep/data/detail/token_formats.hpp>
#include <lockstep/data/paths.hpp>
#include <lockstep/data/token_files.hpp>
#include <lockstep/plan/shards.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <set>
#include <span>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

/// The system takes back a mapping's pages as it needs them, but allows a process only 65,530 mappings.
inline constexpr std::int64_t bytes_for_mapping = default_cache_bytes / 16'384;

}  // namespace detail

LOCKSTEP_INLINE TokenFiles::TokenFiles(const Paths& paths, TokenFilesOptions options)
    : options_(std::move(options)),
      cache_(std::make_shared<detail::BlockCache<Block>>(detail::bytes_for_mapping,
                                                         detail::default_cache_bytes)) {
  const auto context = options_.context;
  detail::require(context >= 1, "TokenFiles: context is {}; give 1 or more", context);
  std::vector<std::int64_t> windows;
  detail::FileSelection selection(paths, options_.extensions);
  if (std::ranges::any_of(selection.taken(), detail::has_megatron_index))
    selection.leave_out_found(detail::is_megatron_cache);
  detail::DataDigest digest;
  for (const auto& path : selection.taken()) {
    const auto& file = files_.emplace_back(open(path, digest));
    windows.push_back(std::max<std::int64_t>(file.format.count - 1, 0) / context);
  }
  shards_ = Shards(windows, options_.shuffle, {digest.text(), selection.summary()});
  detail::require<FileError>(size() > 0,
                             "TokenFiles: no file in {} has more than {} tokens; give a shorter context",
                             selection.places(), context);
}

LOCKSTEP_INLINE at::Tensor TokenFiles::get_batch(std::span<const std::int64_t> indices) const {
  const auto length = options_.context + 1;
  auto batch = at::empty({std::ssize(indices), length}, at::kLong);
  auto* row = batch.data_ptr<std::int64_t>();
  for (const auto index : indices) {
    read_window(index, {row, row + length});
    row += length;
  }
  return batch;
}

LOCKSTEP_INLINE TokenFiles::TokenFile TokenFiles::open(const std::filesystem::path& path,
                                                       detail::DataDigest& digest) const {
  const detail::File bytes(path);
  const auto head =
      bytes.read_at(0, static_cast<std::size_t>(std::min(bytes.size(), detail::npy_header_limit)));
  TokenFile file{path, detail::has_megatron_index(path) && !head.starts_with(detail::npy_magic)
                           ? detail::megatron_token_format(bytes)
                           : detail::token_format(head, bytes.size(), options_.raw, path.string())};

  const auto& format = file.format;
  if (format.count == 0) return file;
  std::vector<std::int64_t> tokens(static_cast<std::size_t>(std::min<std::int64_t>(format.count, 2048)));
  const auto last = format.count - std::ssize(tokens);
  digest.add(format.count);
  for (const auto first : std::set{std::int64_t{0}, last / 2, last}) {
    const auto piece =
        bytes.read_at(file.byte_of(first), tokens.size() * static_cast<std::size_t>(format.width));
    detail::decode_tokens(format, piece.data(), tokens);
    require_in_vocabulary(file, first, tokens);
    digest.add(tokens.data(), tokens.size() * sizeof(std::int64_t));
  }
  return file;
}

LOCKSTEP_INLINE void TokenFiles::read_window(std::int64_t index, std::span<std::int64_t> out) const {
  const auto context = options_.context;
  const auto [block, row] = cache_->find(shards_, index, [&](std::int64_t shard, detail::Range rows) {
    const auto number = static_cast<std::size_t>(shard);
    const auto& file = files_[number];
    const detail::Range bytes{file.byte_of(rows.begin * context), file.byte_of(rows.end * context + 1)};
    return Block{detail::map_bytes(file.path, bytes), number, rows.begin * context};
  });
  const auto& file = files_[block->file];
  detail::decode_tokens(file.format, block->bytes.get() + row * context * file.format.width, out);

  require_in_vocabulary(file, block->first_token + row * context, out);
}

LOCKSTEP_INLINE void TokenFiles::require_in_vocabulary(const TokenFile& file, std::int64_t first_token,
                                                       std::span<const std::int64_t> tokens) const {
  if (!options_.vocabulary) return;
  const auto limit = *options_.vocabulary;
  const auto wrong = std::ranges::find_if(tokens, [&](auto token) { return token < 0 || token >= limit; });
  if (wrong == tokens.end()) return;
  detail::fail<FileError>(
      "{}, byte {}: token {} is outside the vocabulary of {}; check `vocabulary` and `raw`",
      file.path.string(), file.byte_of(first_token + (wrong - tokens.begin())), *wrong, limit);
}

}  // namespace lockstep
