#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include <array>
#include <concepts>
#include <cstdint>
#include <optional>
#include <random>
#include <string>

namespace lockstep {

/// Seeds the default generators of the CPU and of every GPU. Below 2^32 this is `torch::manual_seed`;
/// above, the high bits count too.
void set_seed(std::uint64_t seed);

/// The CPU generator of one sample, whichever thread loads it. The default generator is not touched.
at::Generator seed_worker(std::uint64_t seed, std::int64_t position);

namespace detail {

std::array<std::uint32_t, 8> draw_seed_words(const std::optional<at::Generator>& generator);

}  // namespace detail

/// A standard engine that is seeded from `generator`, or else from the default one, and so by the sample,
/// part or micro-batch for which that is keyed.
template <std::constructible_from<std::seed_seq&> Engine = std::mt19937_64>
Engine keyed_engine(const std::optional<at::Generator>& generator = {}) {
  const auto words = detail::draw_seed_words(generator);
  std::seed_seq sequence(words.begin(), words.end());
  return Engine(sequence);
}

/// The default generators of the CPU and of one other device.
struct GeneratorState {
  int version = 1;
  std::string cpu{};           ///< The generator's bytes, in hexadecimal.
  std::string device = "cpu";  ///< Such as "cuda:1".
  std::string on_device{};     ///< Empty for the CPU.

  void fields(auto&& field) {
    field("version", version);
    field("cpu", cpu);
    field("device", device);
    field("on_device", on_device);
  }
  bool operator==(const GeneratorState&) const = default;
};

GeneratorState generator_state(c10::Device device = c10::kCPU);

void restore_generator_state(const GeneratorState& state);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/random/seed_inl.hpp>
#endif
