#pragma once

#include <cstddef>
#include <cstdint>
#include <random>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline constexpr std::int64_t max_pytorch_order_size = std::int64_t{1} << 32;

/// What `torch.randperm(size)` gives on a CPU generator with that seed.
inline std::vector<std::uint32_t> pytorch_order(std::int64_t size, std::uint64_t seed) {
  constexpr std::size_t first_size_with_wide_draws = 0xffffffff / 20;
  std::mt19937 draw(static_cast<std::uint32_t>(seed));
  const auto count = static_cast<std::size_t>(size);
  std::vector<std::uint32_t> order(count);
  for (std::size_t i = 0; i < count; ++i) order[i] = static_cast<std::uint32_t>(i);
  if (count < first_size_with_wide_draws) {
    for (std::size_t i = 0; i + 1 < count; ++i) std::swap(order[i], order[i + draw() % (count - i)]);
  } else {
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t high = draw();
      std::swap(order[i], order[(high << 32 | draw()) % (i + 1)]);
    }
  }
  return order;
}

}  // namespace lockstep::detail
