#pragma once

#include <lockstep/detail/base/mix.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/plan/block_shuffle.hpp>
#include <lockstep/plan/permutation.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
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

  /// The offsets `offset + i * stride` must lie within the epoch.
  void fill(std::int64_t offset, std::span<std::int64_t> out, std::int64_t stride) const {
    while (!out.empty()) {
      const auto [number, within] = windows_.find(offset);
      const auto samples = window(static_cast<std::int64_t>(number));
      const auto count = std::min(std::ssize(out), divide_up(samples.size() - within, stride));
      const auto part = out.first(static_cast<std::size_t>(count));
      Permutation(samples.size(), absorb(key_, number)).fill(within, part, stride);
      for (auto& index : part) index = samples.at(index);
      out = out.subspan(part.size());
      offset += count * stride;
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

}  // namespace lockstep::detail
