#pragma once

#include <array>
#include <cstdint>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline constexpr std::int64_t max_pytorch_order_size = std::int64_t{1} << 32;

/// The numbers of `std::mt19937`, whose header would add a tenth to the time that `plan/` takes to compile.
class MersenneTwister {
 public:
  explicit MersenneTwister(std::uint32_t seed) {
    for (std::uint32_t i = 0; i < words; ++i) {
      state_[i] = std::exchange(seed, 1812433253U * (seed ^ seed >> 30) + i + 1);
    }
  }

  std::uint32_t operator()() {
    const auto here = std::exchange(next_, (next_ + 1) % words);
    const auto joined = (state_[here] & 0x80000000U) | (state_[next_] & 0x7fffffffU);
    auto word = state_[here] = state_[(here + 397) % words] ^ joined >> 1 ^ (joined & 1) * 0x9908b0dfU;
    word ^= word >> 11;
    word ^= word << 7 & 0x9d2c5680U;
    word ^= word << 15 & 0xefc60000U;
    return word ^ word >> 18;
  }

 private:
  static constexpr std::uint32_t words = 624;

  std::array<std::uint32_t, words> state_{};
  std::uint32_t next_ = 0;
};

/// What `torch.randperm(size)` gives on a CPU generator with that seed.
inline std::vector<std::uint32_t> pytorch_order(std::int64_t size, std::uint64_t seed) {
  constexpr std::size_t first_size_with_wide_draws = 0xffffffff / 20;
  MersenneTwister draw(static_cast<std::uint32_t>(seed));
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
