#pragma once

#include <ATen/ops/from_blob.h>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/seed.hpp>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

#include <cstdint>
#include <mutex>
#include <string>

namespace lockstep {

LOCKSTEP_INLINE void set_seed(std::uint64_t seed) {
  at::manual_seed(seed);
  if (seed >> 32 != 0) detail::key_cpu_generator(at::detail::getDefaultCPUGenerator(), seed);
}

LOCKSTEP_INLINE at::Generator seed_worker(std::uint64_t seed, std::int64_t position) {
  auto generator = at::make_generator<at::CPUGeneratorImpl>();
  detail::key_cpu_generator(generator, derive_seed(seed, Purpose::sample, position));
  return generator;
}

namespace detail {

LOCKSTEP_INLINE std::array<std::uint32_t, 8> draw_seed_words(const std::optional<at::Generator>& generator) {
  std::array<std::uint32_t, 8> words{};
  at::from_blob(words.data(), {std::ssize(words)}, at::kInt).random_(generator);
  return words;
}

inline at::Tensor generator_bytes(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

inline std::string save_generator(c10::Device device) {
  const auto bytes = generator_bytes(default_generator(device));
  return to_hex({static_cast<const char*>(bytes.const_data_ptr()), bytes.nbytes()});
}

inline void load_generator(c10::Device device, const std::string& text) {
  auto generator = default_generator(device);
  const auto bytes = generator_bytes(generator);
  const auto saved = from_hex(text);
  require(saved && saved->size() == bytes.nbytes(),
          "restore_generator_state: the state for {} has {} characters, not {} hexadecimal digits; take it "
          "from generator_state",
          device.str(), text.size(), 2 * bytes.nbytes());
  saved->copy(static_cast<char*>(bytes.data_ptr()), saved->size());
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(bytes);
}

}  // namespace detail

LOCKSTEP_INLINE GeneratorState generator_state(c10::Device device) {
  return {.cpu = detail::save_generator(c10::kCPU),
          .device = device.str(),
          .on_device = device.is_cpu() ? "" : detail::save_generator(device)};
}

LOCKSTEP_INLINE void restore_generator_state(const GeneratorState& state) {
  detail::require_state_version("restore_generator_state", state.version, 1);
  detail::load_generator(c10::kCPU, state.cpu);
  if (!state.on_device.empty()) detail::load_generator(c10::Device(state.device), state.on_device);
}

}  // namespace lockstep
