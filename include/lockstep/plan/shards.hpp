#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// How a dataset of many files is shuffled. Each file is cut into blocks, and the samples of `blocks` blocks
/// at a time are mixed. With both left out, 512 blocks of 32 are spread. With one given, the other is 512
/// samples or 32 blocks.
struct BlockShuffle {
  std::int64_t block_size = 0;  ///< Samples.
  std::int64_t blocks = 0;
  /// Takes one block from each of `blocks` equal stretches of the dataset, so that sorted files mix well.
  /// Otherwise they are drawn from anywhere.
  bool spread = false;
};

namespace detail {

/// The default of runs that were started before blocks were spread, and go on with it.
inline constexpr BlockShuffle coarse_blocks{512, 32};

inline BlockShuffle completed(BlockShuffle shuffle) {
  require(shuffle.block_size >= 0 && shuffle.blocks >= 0,
          "BlockShuffle: block_size is {} and blocks is {}; give 1 or more of each", shuffle.block_size,
          shuffle.blocks);
  if (shuffle.block_size == 0 && shuffle.blocks == 0) return {32, 512, true};
  return {shuffle.block_size > 0 ? shuffle.block_size : coarse_blocks.block_size,
          shuffle.blocks > 0 ? shuffle.blocks : coarse_blocks.blocks, shuffle.spread};
}

}  // namespace detail

/// What is known of the files behind some shards. Each may be empty.
struct ShardsOrigin {
  std::string digest{};  ///< A digest of their contents. A run refuses to resume with another.
  std::string files{};   ///< The files taken and left out. A run prints this at its start.
};

/// Where the samples of a dataset lie: numbered in a row, file after file. A dataset that has
/// `const Shards& shards() const` is shuffled in blocks, and can be read one file per rank.
class Shards {
 public:
  struct Place {
    std::int64_t shard = 0;
    std::int64_t row = 0;
  };

  /// `sizes` are the samples in each shard; any may be 0.
  explicit Shards(const std::vector<std::int64_t>& sizes = {}, BlockShuffle shuffle = {},
                  ShardsOrigin origin = {})
      : shuffle_(detail::completed(shuffle)), origin_(std::move(origin)) {
    for (const auto size : sizes) {
      detail::require(size >= 0 && size <= std::numeric_limits<std::int64_t>::max() - total(),
                      "Shards: shard {} has size {}; give 0 or more, and less than 2^63 in all", count(),
                      size);
      starts_.push_back(total() + size);
    }
  }

  std::int64_t count() const { return std::ssize(starts_) - 1; }
  std::int64_t total() const { return starts_.back(); }
  /// The index of a shard's first sample.
  std::int64_t start(std::int64_t shard) const { return starts_.at(static_cast<std::size_t>(shard)); }
  std::int64_t size(std::int64_t shard) const { return start(shard + 1) - start(shard); }
  const BlockShuffle& shuffle() const { return shuffle_; }
  const ShardsOrigin& origin() const { return origin_; }

  Place locate(std::int64_t index) const {
    detail::require(index >= 0 && index < total(), "Shards: index is {}; give 0 to {}", index, total() - 1);
    const auto next = std::upper_bound(starts_.begin(), starts_.end(), index);
    return {.shard = next - starts_.begin() - 1, .row = index - next[-1]};
  }

 private:
  std::vector<std::int64_t> starts_{0};
  BlockShuffle shuffle_;
  ShardsOrigin origin_;
};

namespace detail {

template <class T>
concept HasShards = requires(const T& dataset) {
  { dataset.shards() } -> std::convertible_to<const Shards&>;
};

/// The indices of each shard that has any.
inline std::vector<Range> filled_shards(const Shards& shards) {
  std::vector<Range> ranges;
  for (std::int64_t shard = 0; shard < shards.count(); ++shard) {
    if (shards.size(shard) > 0) ranges.push_back({shards.start(shard), shards.start(shard + 1)});
  }
  return ranges;
}

/// `coarse` is for a stored run.
inline BlockShuffle shuffle_of(const Shards& shards, bool coarse) {
  return coarse && shards.shuffle().spread ? coarse_blocks : shards.shuffle();
}

inline std::string describe_shuffle(const BlockShuffle& shuffle) {
  return fmt::format("mixed {} {}blocks of {} at a time", shuffle.blocks, shuffle.spread ? "spread " : "",
                     shuffle.block_size);
}

/// Equal for shards that are read in the same order. The text is stored, and never changes.
inline std::string describe_shards(const Shards& shards, bool coarse = false) {
  const auto ranges = filled_shards(shards);
  std::uint64_t digest = 0;
  for (const auto& range : ranges) digest = absorb(digest, static_cast<std::uint64_t>(range.size()));
  return fmt::format("{} with lengths {:016x}, {}", ranges.size(), digest,
                     describe_shuffle(shuffle_of(shards, coarse)));
}

inline bool names_coarse_blocks(const std::string& stored) {
  return stored.find(describe_shuffle(coarse_blocks)) != std::string::npos;
}

}  // namespace detail
}  // namespace lockstep
