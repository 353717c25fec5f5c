#pragma once

#include <lockstep/core/detail/math.hpp>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <mutex>
#include <optional>

namespace lockstep::detail {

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

/// What LibTorch took from the system's entropy for its default generator, read before `main` can replace it.
inline const std::uint64_t startup_seed = []() noexcept {
  return at::detail::getDefaultCPUGenerator().current_seed();
}();

/// True if the default CPU generator has given numbers that no seed of the user's decides.
inline bool drew_before_seeding() {
  auto* cpu = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(cpu->mutex_);
  const auto engine = cpu->engine().data();
  return engine.seed_ == startup_seed && engine.next_ != 0;
}

}  // namespace lockstep::detail
