#pragma once

#include <lockstep/core/detail/math.hpp>

#include <concepts>
#include <cstdint>

namespace lockstep {

/// What a derived seed is for. The numbers decide stored runs and never change.
enum class Purpose : std::uint64_t {
  shuffle = 1,      ///< (epoch), or in a mixture (epoch, source): the order of the samples.
  sample = 2,       ///< (position): one sample's augmentation.
  step = 3,         ///< (step, passes done): code that all ranks run alike.
  micro_batch = 4,  ///< (step, pass, micro-batch): dropout and other noise.
  evaluation = 5,   ///< (batch): noise during evaluation.
  user = 6,         ///< Yours: the library derives nothing from it.
  part = 7,         ///< (name, index): the making of a part. (name, index, count): a visit to it.
  draw = 8,         ///< (position): which sample is drawn by weight.
  rank = 9,         ///< (rank): the default generators, where only the rank is known.
  load = 10,        ///< (position): what a dataset draws from the default generators for one sample.
  stream = 11,      ///< (epoch, position), or (epoch) for its start: the same for a stream.
};

/// A seed for one piece of work. Parts are mixed, never added, so (seed 1, epoch 0) and (seed 0, epoch 1)
/// are unrelated.
template <std::integral... Parts>
constexpr std::uint64_t derive_seed(std::uint64_t seed, Purpose purpose, Parts... parts) {
  auto key = detail::absorb(seed, static_cast<std::uint64_t>(purpose));
  ((key = detail::absorb(key, static_cast<std::uint64_t>(parts))), ...);
  return key;
}

}  // namespace lockstep
