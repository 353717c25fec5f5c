#pragma once

#include <concepts>
#include <cstdint>

namespace lockstep {

/// What a derived seed is for. The numbers decide stored runs and never change.
enum class Purpose : std::uint64_t {
  shuffle = 1,      ///< (epoch): the order of the samples.
  sample = 2,       ///< (position): one sample's augmentation.
  step = 3,         ///< (step, passes done): code that all ranks run alike.
  micro_batch = 4,  ///< (step, pass, micro-batch): dropout and other noise.
  evaluation = 5,   ///< (batch): noise during evaluation.
  user = 6,         ///< Yours: the library derives nothing from it.
};

namespace detail {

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

}  // namespace detail

/// A seed for one piece of work. Parts are mixed, never added, so (seed 1, epoch 0) and (seed 0, epoch 1)
/// are unrelated.
template <std::integral... Parts>
constexpr std::uint64_t derive_seed(std::uint64_t seed, Purpose purpose, Parts... parts) {
  auto key = detail::absorb(seed, static_cast<std::uint64_t>(purpose));
  ((key = detail::absorb(key, static_cast<std::uint64_t>(parts))), ...);
  return key;
}

}  // namespace lockstep
