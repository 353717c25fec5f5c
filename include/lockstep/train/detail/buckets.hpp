#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/train/detail/gradient_stack.hpp>
#include <lockstep/train/detail/sharding.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Elements of one arena of a GradientStack that travel together.
struct Bucket {
  std::size_t arena;
  Range range;                    ///< Empty if the optimizer is sharded.
  std::size_t parameters_needed;  ///< How many of the stack's first parameters must be ready.
  OwnedSegments owned{};          ///< The elements whose sums each rank is to get.
};

/// How many of the stack's parameters must be ready for an arena to be complete up to an offset. The count
/// never falls from call to call.
struct ParametersBefore {
  const GradientStack& stack;
  std::size_t arena;
  std::size_t next = 0;
  std::size_t count = 0;

  std::size_t operator()(std::int64_t end) {
    const auto& slots = stack.slots();
    for (; next < slots.size() && (slots[next].arena != arena || slots[next].range.begin < end); ++next) {
      if (slots[next].arena == arena) count = next + 1;
    }
    return count;
  }
};

/// Appends buckets whose size `ranks` divides. They ignore the edges of parameters, so that a huge one does
/// not make a huge bucket.
inline void cut_evenly(std::vector<Bucket>& buckets, const GradientStack& stack, std::size_t arena,
                       std::int64_t bucket_bytes, int ranks) {
  const auto& flat = stack.arenas()[arena];
  const auto length = divide_up(bucket_bytes, flat.element_size() * ranks) * ranks;
  ParametersBefore needed{stack, arena};
  for (std::int64_t begin = 0; begin < flat.numel(); begin += length) {
    const auto end = std::min(begin + length, flat.numel());
    buckets.push_back({arena, {begin, end}, needed(end)});
  }
}

/// Appends buckets that each hold some chunks of every rank.
inline void cut_by_owners(std::vector<Bucket>& buckets, const GradientStack& stack, std::size_t arena,
                          std::int64_t bucket_bytes, const OwnedChunks& chunks) {
  const auto bytes_a_round = stack.arenas()[arena].element_size() * std::ssize(chunks.alone);
  auto rounds = cut_into_rounds(chunks.alone, divide_up(bucket_bytes, bytes_a_round));
  // Shared chunks go in one bucket, or a rank's sum would replace what it has yet to send to another.
  if (!std::ranges::all_of(chunks.shared, &std::vector<Segment>::empty)) rounds.push_back(chunks.shared);
  ParametersBefore needed{stack, arena};
  for (auto& round : rounds) {
    std::int64_t end = 0;
    for (const auto& segments : round) end = std::max(end, segments.empty() ? 0 : segments.back().range.end);
    buckets.push_back({arena, {}, needed(end), std::move(round)});
  }
}

}  // namespace lockstep::detail
