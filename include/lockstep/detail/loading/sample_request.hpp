#pragma once

#include <lockstep/plan/shard_batch.hpp>

#include <ATen/core/Generator.h>

#include <cstddef>
#include <cstdint>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// An ordinary dataset sees only the indices.
struct SampleRequest : std::vector<std::size_t> {
  std::uint64_t seed = 0;
  ShardBatch<std::int64_t> batch{};
};

template <class D>
using SeededBatch = std::vector<decltype(std::declval<D&>().get(0, std::declval<at::Generator&>()))>;

}  // namespace lockstep::detail
