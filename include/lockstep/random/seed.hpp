#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/state.hpp>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <ATen/core/Tensor.h>

#include <cstdint>
#include <mutex>
#include <optional>

namespace lockstep {
namespace detail {

/// LibTorch's own seeding keeps 32 bits, so this writes the whole state of the engine.
inline void key_cpu_generator(const at::Generator& generator, std::uint64_t key) {
  auto* cpu = generator.get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(cpu->mutex_);
  auto engine = cpu->engine();
  auto data = engine.data();
  data.seed_ = key;
  data.seeded_ = true;
  data.left_ = 1;  // The first draw twists the state, as it does after ordinary seeding.
  data.next_ = 0;
  auto counter = mix(key);
  for (std::size_t i = 0; i < data.state_.size(); i += 2) {
    const auto word = mix(counter += golden_gamma);
    data.state_[i] = static_cast<std::uint32_t>(word);
    data.state_[i + 1] = static_cast<std::uint32_t>(word >> 32);
  }
  engine.set_data(data);
  cpu->set_engine(engine);
  cpu->set_next_float_normal_sample(std::nullopt);
  cpu->set_next_double_normal_sample(std::nullopt);
}

inline at::Generator default_generator(c10::Device device) {
  return at::globalContext().defaultGenerator(device);
}

inline void rekey_default_generators(std::uint64_t key, c10::Device device) {
  key_cpu_generator(at::detail::getDefaultCPUGenerator(), key);
  if (device.is_cpu()) return;
  auto generator = default_generator(device);
  const std::scoped_lock lock(generator.mutex());
  generator.set_current_seed(key);
}

}  // namespace detail

/// Seeds the default generators of the CPU and of every GPU. Below 2^32 this is `torch::manual_seed`;
/// above, the high bits count too.
inline void set_seed(std::uint64_t seed) {
  at::manual_seed(seed);
  if (seed >> 32 != 0) detail::key_cpu_generator(at::detail::getDefaultCPUGenerator(), seed);
}

/// The CPU generator of one sample, whichever thread loads it. The default generator is not touched.
inline at::Generator seed_worker(std::uint64_t seed, std::int64_t position) {
  auto generator = at::make_generator<at::CPUGeneratorImpl>();
  detail::key_cpu_generator(generator, derive_seed(seed, Purpose::sample, position));
  return generator;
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

namespace detail {

inline constexpr std::string_view hex_digits = "0123456789abcdef";

inline at::Tensor generator_bytes(at::Generator generator) {
  const std::scoped_lock lock(generator.mutex());
  return generator.get_state();
}

inline std::string save_generator(c10::Device device) {
  const auto bytes = generator_bytes(default_generator(device));
  std::string text;
  for (const auto byte : c10::ArrayRef(bytes.const_data_ptr<std::uint8_t>(), bytes.nbytes())) {
    text += {hex_digits[byte >> 4], hex_digits[byte & 15]};
  }
  return text;
}

inline void load_generator(c10::Device device, const std::string& text) {
  auto generator = default_generator(device);
  const auto bytes = generator_bytes(generator);
  require(text.size() == 2 * bytes.nbytes() && text.find_first_not_of(hex_digits) == std::string::npos,
          "restore_generator_state: the state for {} has {} characters, not {} hexadecimal digits; take it "
          "from generator_state",
          device.str(), text.size(), 2 * bytes.nbytes());
  auto* out = bytes.data_ptr<std::uint8_t>();
  for (std::size_t i = 0; i < text.size(); i += 2) {
    *out++ = static_cast<std::uint8_t>(hex_digits.find(text[i]) << 4 | hex_digits.find(text[i + 1]));
  }
  const std::scoped_lock lock(generator.mutex());
  generator.set_state(bytes);
}

}  // namespace detail

inline GeneratorState generator_state(c10::Device device = c10::kCPU) {
  return {.cpu = detail::save_generator(c10::kCPU),
          .device = device.str(),
          .on_device = device.is_cpu() ? "" : detail::save_generator(device)};
}

inline void restore_generator_state(const GeneratorState& state) {
  detail::require_state_version("restore_generator_state", state.version, 1);
  detail::load_generator(c10::kCPU, state.cpu);
  if (!state.on_device.empty()) detail::load_generator(c10::Device(state.device), state.on_device);
}

}  // namespace lockstep
