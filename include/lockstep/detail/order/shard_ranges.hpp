#pragma once

#include <lockstep/detail/base/mix.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/plan/shards.hpp>

#include <fmt/format.h>

#include <concepts>
#include <cstdint>
#include <string>
#include <vector>

namespace lockstep::detail {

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

/// Equal for shards that are read in the same order.
inline std::string describe_shards(const Shards& shards) {
  const auto ranges = filled_shards(shards);
  std::uint64_t digest = 0;
  for (const auto& range : ranges) digest = absorb(digest, static_cast<std::uint64_t>(range.size()));
  return fmt::format("{} with lengths {:016x}, mixed {} blocks of {} at a time", ranges.size(), digest,
                     shards.shuffle().blocks, shards.shuffle().block_size);
}

}  // namespace lockstep::detail
