#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <ATen/CPUGeneratorImpl.h>
#include <ATen/Context.h>
#include <ATen/core/Generator.h>
#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <mutex>
#include <optional>
#include <string_view>
#include <thread>
#include <utility>
#include <vector>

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

/// The default generators of the CPU and of a device, to be put back later.
class SavedGenerators {
 public:
  explicit SavedGenerators(c10::Device device) {
    add(c10::kCPU);
    if (!device.is_cpu()) add(device);
  }

  void restore() {
    for (auto& [generator, state] : saved_) {
      const std::scoped_lock lock(generator.mutex());
      generator.set_state(state);
    }
  }

 private:
  void add(c10::Device device) {
    auto generator = default_generator(device);
    const std::scoped_lock lock(generator.mutex());
    saved_.emplace_back(generator, generator.get_state());
  }

  std::vector<std::pair<at::Generator, at::Tensor>> saved_;
};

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

/// Gives a process that has neither seeded nor drawn the same numbers at every start.
inline void seed_unless_seeded() {
  if (at::detail::getDefaultCPUGenerator().current_seed() == startup_seed && !drew_before_seeding())
    at::manual_seed(c10::default_rng_seed_val);
}

/// Reserves the default generators for this thread's loops, for as long as the result lives.
inline std::shared_ptr<void> claim_default_generators(std::string_view who) {
  static std::mutex mutex;
  static std::weak_ptr<std::thread::id> claimed;
  const std::scoped_lock lock(mutex);
  auto claim = claimed.lock();
  if (!claim) claimed = claim = std::make_shared<std::thread::id>(std::this_thread::get_id());
  require<UsageError>(
      *claim == std::this_thread::get_id(),
      "{}: another thread is in a loop too, and the two would mix their random numbers; give each a process",
      who);
  return claim;
}

/// The next 64 bits of the default CPU generator.
inline std::uint64_t draw_key() {
  auto* cpu = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(cpu->mutex_);
  return cpu->random64();
}

/// Numbers that change with a draw from the default generators of the CPU and of a device. Both are 0 after
/// `rekey_default_generators`.
using GeneratorPositions = std::pair<std::uint64_t, std::uint64_t>;

inline GeneratorPositions generator_positions(c10::Device device) {
  const auto on_device = device.is_cpu() ? 0 : default_generator(device).get_offset();
  auto* cpu = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(cpu->mutex_);
  const auto engine = cpu->engine().data();
  return {engine.next_ == 0 ? 0 : std::uint64_t{engine.state_[0]} << 32 | engine.next_, on_device};
}

}  // namespace lockstep::detail
