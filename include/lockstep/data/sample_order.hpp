#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/data/shards.hpp>
#include <lockstep/plan/permutation.hpp>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Ranges laid end to end.
class RangeChain {
 public:
  void append(Range range) {
    ranges_.push_back(range);
    starts_.push_back(size() + range.size());
  }
  std::int64_t size() const { return starts_.back(); }

  /// The range that holds the chain's `offset`-th value, and how far into it that is.
  std::pair<std::size_t, std::int64_t> find(std::int64_t offset) const {
    const auto start = std::upper_bound(starts_.begin(), starts_.end(), offset) - 1;
    return {static_cast<std::size_t>(start - starts_.begin()), offset - *start};
  }
  std::int64_t at(std::int64_t offset) const {
    const auto [range, within] = find(offset);
    return ranges_[range].begin + within;
  }

 private:
  std::vector<Range> ranges_;
  std::vector<std::int64_t> starts_{0};
};

/// One epoch of a BlockShuffle. A window is the blocks that are mixed together. Making it takes time in
/// proportion to the blocks, and one number is kept for each window.
class BlockOrder {
 public:
  BlockOrder(std::vector<Range> shards, BlockShuffle shuffle, std::uint64_t key)
      : shards_(std::move(shards)),
        shuffle_(shuffle),
        key_(key),
        blocks_(number_blocks()),
        block_order_(blocks_.size(), key) {
    for (std::int64_t number = 0; number < divide_up(blocks_.size(), shuffle.blocks); ++number) {
      windows_.append({0, window(number).size()});
    }
  }

  void fill(std::int64_t offset, std::span<std::int64_t> out) const {
    while (!out.empty()) {
      const auto [number, within] = windows_.find(offset);
      const auto samples = window(static_cast<std::int64_t>(number));
      const auto part =
          out.first(static_cast<std::size_t>(std::min(std::ssize(out), samples.size() - within)));
      Permutation(samples.size(), absorb(key_, number)).fill(within, part);
      for (auto& index : part) index = samples.at(index);
      out = out.subspan(part.size());
      offset += std::ssize(part);
    }
  }

 private:
  RangeChain number_blocks() const {
    RangeChain blocks;
    for (const auto& shard : shards_) blocks.append({0, divide_up(shard.size(), shuffle_.block_size)});
    return blocks;
  }

  RangeChain window(std::int64_t number) const {
    const auto first = number * shuffle_.blocks;
    RangeChain samples;
    for (std::int64_t i = 0; i < std::min(shuffle_.blocks, blocks_.size() - first); ++i) {
      const auto [shard, block] = blocks_.find(block_order_.at(first + i));
      const auto begin = shards_[shard].begin + block * shuffle_.block_size;
      samples.append({begin, begin + std::min(shuffle_.block_size, shards_[shard].end - begin)});
    }
    return samples;
  }

  std::vector<Range> shards_;
  BlockShuffle shuffle_;
  std::uint64_t key_;
  RangeChain blocks_;
  Permutation block_order_;
  RangeChain windows_;
};

/// The order, in each epoch, of some ranges of a dataset's indices.
class SampleOrder {
 public:
  /// With no `seed` nothing is shuffled; with no `blocks` all samples are mixed at once.
  SampleOrder(std::vector<Range> ranges, std::optional<std::uint64_t> seed,
              std::optional<BlockShuffle> blocks)
      : ranges_(std::move(ranges)), seed_(seed), blocks_(blocks) {
    for (const auto& range : ranges_) indices_.append(range);
  }

  /// The indices from `offset` on; they must not pass the epoch's end.
  void fill(std::int64_t epoch, std::int64_t offset, std::span<std::int64_t> out) {
    if (out.empty()) return;
    const auto key = derive_seed(seed_.value_or(0), Purpose::shuffle, epoch);
    if (seed_ && blocks_) {
      if (!block_order_ || epoch != block_epoch_) block_order_.emplace(ranges_, *blocks_, key);
      block_epoch_ = epoch;
      block_order_->fill(offset, out);
      return;
    }
    if (seed_) {
      Permutation(indices_.size(), key).fill(offset, out);
    } else {
      std::iota(out.begin(), out.end(), offset);
    }
    for (auto& index : out) index = indices_.at(index);
  }

 private:
  std::vector<Range> ranges_;
  RangeChain indices_;
  std::optional<std::uint64_t> seed_;
  std::optional<BlockShuffle> blocks_;
  std::optional<BlockOrder> block_order_;
  std::int64_t block_epoch_ = 0;
};

}  // namespace lockstep::detail
