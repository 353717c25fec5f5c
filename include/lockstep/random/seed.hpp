#pragma once

#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <string>

namespace lockstep {

/// Seeds the default generators of the CPU and of every GPU. Below 2^32 this is `torch::manual_seed`;
/// above, the high bits count too.
void set_seed(std::uint64_t seed);

/// The CPU generator of one sample, whichever thread loads it. The default generator is not touched.
at::Generator seed_worker(std::uint64_t seed, std::int64_t position);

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
