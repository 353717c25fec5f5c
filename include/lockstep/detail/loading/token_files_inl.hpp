#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/token_files.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/mapping.hpp>
#include <lockstep/detail/formats/npy.hpp>
#include <lockstep/detail/formats/token_format.hpp>
#include <lockstep/detail/formats/token_parsing.hpp>
#include <lockstep/detail/loading/block_cache.hpp>
#include <lockstep/plan/shards.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <memory>
#include <span>
#include <utility>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE TokenFiles::TokenFiles(const std::filesystem::path& path, TokenFilesOptions options)
    : options_(std::move(options)), cache_(std::make_shared<detail::BlockCache<Block>>()) {
  const auto context = options_.context;
  detail::require(context >= 1, "TokenFiles: context is {}; give 1 or more", context);
  std::vector<std::int64_t> windows;
  for (auto& file : list_files(path, options_.extensions)) {
    const auto format = read_format(file);
    windows.push_back(std::max<std::int64_t>(format.count - 1, 0) / context);
    files_.push_back({std::move(file), format});
  }
  shards_ = Shards(windows, options_.shuffle);
  detail::require<FileError>(size() > 0,
                             "TokenFiles: no file in {} has more than {} tokens; give a shorter context",
                             path.string(), context);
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

LOCKSTEP_INLINE detail::TokenFormat TokenFiles::read_format(const std::filesystem::path& path) const {
  const detail::File file(path);
  const auto size = file.size();
  const auto head = file.read_at(0, static_cast<std::size_t>(std::min(size, detail::npy_header_limit)));
  return detail::token_format(head, size, options_.raw, path.string());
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

  if (!options_.vocabulary) return;
  const auto limit = *options_.vocabulary;
  const auto wrong =
      std::find_if(out.begin(), out.end(), [&](auto token) { return token < 0 || token >= limit; });
  if (wrong != out.end()) {
    detail::fail<FileError>(
        "{}, byte {}: token {} is outside the vocabulary of {}; check `vocabulary` and `raw`",
        file.path.string(), file.byte_of(block->first_token + row * context + (wrong - out.begin())), *wrong,
        limit);
  }
}

}  // namespace lockstep
