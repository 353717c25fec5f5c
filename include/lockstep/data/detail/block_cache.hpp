#pragma once

#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/shards.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>

namespace lockstep::detail {

/// True if blocks of this size may be cached. From larger blocks, readers read only the samples that are
/// asked for.
inline bool fits_cache(std::int64_t block_bytes, const BlockShuffle& shuffle, std::int64_t cache_bytes) {
  return block_bytes <= cache_bytes / 2 / shuffle.blocks;
}

/// The blocks of a reader's files that are in memory: those being mixed, and as many again, since workers
/// move on to the next ones at different moments. Safe for several threads.
template <class Block>
class BlockCache {
 public:
  struct Found {
    std::shared_ptr<const Block> block;
    std::int64_t row = 0;  ///< Within the block.
  };

  /// The block with sample `index`. If it is not in memory, one thread calls `load(shard, rows)` for it,
  /// and only threads that want the same block wait.
  template <class Load>
  Found find(const Shards& shards, std::int64_t index, const Load& load) {
    const auto [shard, row] = shards.locate(index);
    const auto offset = row % shards.shuffle().block_size;
    const auto entry = entry_for(index - offset, shards.shuffle().blocks);

    const std::lock_guard lock(entry->mutex);
    if (!entry->block) {
      const auto first = row - offset;
      const auto count = std::min(shards.shuffle().block_size, shards.size(shard) - first);
      entry->block.emplace(load(shard, Range{first, first + count}));
    }
    return {{entry, &*entry->block}, offset};
  }

 private:
  struct Entry {
    std::mutex mutex;
    std::optional<Block> block;
    std::int64_t last_use = 0;
  };

  std::shared_ptr<Entry> entry_for(std::int64_t first_index, std::int64_t blocks_mixed) {
    const std::lock_guard lock(mutex_);
    auto& entry = entries_[first_index];
    if (!entry) entry = std::make_shared<Entry>();
    entry->last_use = ++uses_;
    if (std::ssize(entries_) - blocks_mixed > blocks_mixed) {
      entries_.erase(std::min_element(entries_.begin(), entries_.end(), [](const auto& a, const auto& b) {
        return a.second->last_use < b.second->last_use;
      }));
    }
    return entry;
  }

  std::mutex mutex_;
  std::map<std::int64_t, std::shared_ptr<Entry>> entries_;
  std::int64_t uses_ = 0;
};

/// A digest of pieces of data, in their order. It is stored in checkpoints, and never changes.
class DataDigest {
 public:
  void add(std::int64_t count) { digest_ = absorb(digest_, static_cast<std::uint64_t>(count)); }
  void add(const void* data, std::size_t size) {
    digest_ = absorb(absorb(digest_, size), crc32c(data, size));
  }

  std::string text() const { return fmt::format("{:016x}", digest_); }

 private:
  std::uint64_t digest_ = 0;
};

}  // namespace lockstep::detail
