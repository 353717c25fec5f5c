#pragma once

#include <cstdint>

namespace lockstep::detail {

inline constexpr std::uint64_t golden_gamma = 0x9e3779b97f4a7c15;

/// The SplitMix64 finaliser: a bijection in which every input bit reaches every output bit.
constexpr std::uint64_t mix(std::uint64_t word) {
  word = (word ^ (word >> 30)) * 0xbf58476d1ce4e5b9;
  word = (word ^ (word >> 27)) * 0x94d049bb133111eb;
  return word ^ (word >> 31);
}

/// Folds one word into a key. Not symmetric, so the order of the words counts.
constexpr std::uint64_t absorb(std::uint64_t key, std::uint64_t word) {
  return mix(mix(key + golden_gamma) ^ word);
}

}  // namespace lockstep::detail
