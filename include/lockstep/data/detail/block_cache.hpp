#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/shards.hpp>

#include <algorithm>
#include <cstdint>
#include <list>
#include <memory>
#include <mutex>
#include <optional>
#include <set>
#include <unordered_map>

namespace lockstep::detail {

inline constexpr std::int64_t default_cache_bytes = std::int64_t{256} << 20;

/// The blocks of one reader that are in memory, whatever their type: those being mixed, and as many again,
/// since workers move on to the next ones at different moments. All readers of the process keep within one
/// bound, at the cost of the one that holds most.
class CachedBlocks {
 public:
  /// Each block counts as `block_bytes`.
  CachedBlocks(std::int64_t block_bytes, std::int64_t bytes_of_all)
      : block_bytes_(block_bytes), bytes_of_all_(bytes_of_all) {
    const std::scoped_lock lock(shared().mutex);
    shared().caches.insert(this);
  }
  CachedBlocks(const CachedBlocks&) = delete;
  CachedBlocks& operator=(const CachedBlocks&) = delete;
  ~CachedBlocks() {
    const std::scoped_lock lock(shared().mutex);
    shared().bytes -= bytes();
    shared().caches.erase(this);
  }

 protected:
  template <class Entry>
  std::shared_ptr<Entry> entry_for(std::int64_t first_index, std::int64_t blocks_mixed) {
    auto& all = shared();
    const std::scoped_lock lock(all.mutex);
    if (const auto found = places_.find(first_index); found != places_.end()) {
      by_use_.splice(by_use_.end(), by_use_, found->second);
      return std::static_pointer_cast<Entry>(by_use_.back().second);
    }
    const auto entry = std::make_shared<Entry>();
    places_[first_index] = by_use_.emplace(by_use_.end(), first_index, entry);
    all.bytes += block_bytes_;
    if (std::ssize(by_use_) - blocks_mixed > blocks_mixed) drop_oldest();
    std::int64_t bound = 0;
    for (const auto* cache : all.caches) bound = std::max(bound, cache->bytes_of_all_);
    while (all.bytes > bound)
      (*std::ranges::max_element(all.caches, {}, &CachedBlocks::bytes))->drop_oldest();
    return entry;
  }

 private:
  struct Shared {
    std::mutex mutex;
    std::set<CachedBlocks*> caches;
    std::int64_t bytes = 0;
  };
  using Entries = std::list<std::pair<std::int64_t, std::shared_ptr<void>>>;

  static Shared& shared() {
    static Shared all;
    return all;
  }

  std::int64_t bytes() const { return std::ssize(by_use_) * block_bytes_; }

  void drop_oldest() {
    places_.erase(by_use_.front().first);
    by_use_.pop_front();
    shared().bytes -= block_bytes_;
  }

  std::int64_t block_bytes_;
  std::int64_t bytes_of_all_;
  Entries by_use_;
  std::unordered_map<std::int64_t, Entries::iterator> places_;
};

/// Safe for several threads.
template <class Block>
class BlockCache : CachedBlocks {
 public:
  using CachedBlocks::CachedBlocks;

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
    const auto entry = entry_for<Entry>(index - offset, shards.shuffle().blocks);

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
  };
};

}  // namespace lockstep::detail
