#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/permutation.hpp>
#include <lockstep/plan/shards.hpp>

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

/// One epoch of a BlockShuffle. A window is the blocks that are mixed together, and one number is kept for
/// each.
///
/// To spread the blocks, they are laid out in rows with a column for each window. Each row is rotated by a
/// random amount, and the windows take the columns in a random order.
class BlockOrder {
 public:
  BlockOrder(std::vector<Range> shards, BlockShuffle shuffle, std::uint64_t key)
      : shards_(std::move(shards)),
        shuffle_(shuffle),
        key_(key),
        blocks_(number_blocks()),
        window_count_(divide_up(blocks_.size(), shuffle.blocks)),
        order_(shuffle.spread ? window_count_ : blocks_.size(), key) {
    const auto sizes = shuffle.spread ? column_sizes() : std::vector<std::int64_t>();
    for (std::int64_t number = 0; number < window_count_; ++number)
      windows_.append(
          {0, shuffle.spread ? sizes[static_cast<std::size_t>(order_.at(number))] : window(number).size()});
  }

  /// The offsets `offset + i * stride` must lie within the epoch.
  void fill(std::int64_t offset, std::span<std::int64_t> out, std::int64_t stride) {
    while (!out.empty()) {
      const auto [number, within] = windows_.find(offset);
      if (std::exchange(open_number_, number) != number) open_ = window(static_cast<std::int64_t>(number));
      const auto count = std::min<std::int64_t>(std::ssize(out), divide_up(open_.size() - within, stride));
      const auto part = out.first(static_cast<std::size_t>(count));
      Permutation(open_.size(), absorb(key_, number)).fill(within, part, stride);
      for (auto& index : part) index = open_.at(index);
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

  /// Empty past the last block.
  Range samples_of(std::int64_t number) const {
    if (number >= blocks_.size()) return {};
    const auto [shard, block] = blocks_.find(number);
    const auto begin = shards_[shard].begin + block * shuffle_.block_size;
    return {begin, begin + std::min(shuffle_.block_size, shards_[shard].end - begin)};
  }

  std::int64_t rows() const { return divide_up(blocks_.size(), window_count_); }

  std::int64_t rotation(std::int64_t row) const {
    return static_cast<std::int64_t>(absorb(~key_, static_cast<std::uint64_t>(row)) %
                                     static_cast<std::uint64_t>(window_count_));
  }

  /// Only a shard's last block can be short, and only the last row can lack blocks.
  std::vector<std::int64_t> column_sizes() const {
    std::vector<std::int64_t> sizes(static_cast<std::size_t>(window_count_), rows() * shuffle_.block_size);
    const auto correct_for = [&](std::int64_t block) {
      const auto column = (block + window_count_ - rotation(block / window_count_)) % window_count_;
      sizes[static_cast<std::size_t>(column)] -= shuffle_.block_size - samples_of(block).size();
    };
    std::int64_t block = 0;
    for (const auto& shard : shards_)
      correct_for((block += divide_up(shard.size(), shuffle_.block_size)) - 1);
    for (; block < rows() * window_count_; ++block) correct_for(block);
    return sizes;
  }

  RangeChain window(std::int64_t number) const {
    RangeChain samples;
    if (shuffle_.spread) {
      const auto column = order_.at(number);
      for (std::int64_t row = 0; row < rows(); ++row)
        samples.append(samples_of(row * window_count_ + (column + rotation(row)) % window_count_));
    } else {
      const auto first = number * shuffle_.blocks;
      for (std::int64_t i = 0; i < std::min(shuffle_.blocks, blocks_.size() - first); ++i)
        samples.append(samples_of(order_.at(first + i)));
    }
    return samples;
  }

  std::vector<Range> shards_;
  BlockShuffle shuffle_;
  std::uint64_t key_;
  RangeChain blocks_;
  std::int64_t window_count_;
  Permutation order_;  ///< Of the columns, or else of the blocks.
  RangeChain windows_;
  std::size_t open_number_ = static_cast<std::size_t>(-1);
  RangeChain open_;  ///< The samples of the window that was read last.
};

}  // namespace lockstep::detail
