#pragma once

#include <ATen/CPUGeneratorImpl.h>

#include <cstdint>
#include <mutex>

namespace lockstep::detail {

/// What LibTorch took from the system's entropy for its default generator, read before `main` can replace it.
inline const std::uint64_t startup_seed = []() noexcept {
  return at::detail::getDefaultCPUGenerator().current_seed();
}();

/// Whether the default CPU generator has given numbers that no seed of the user's decides.
inline bool drew_before_seeding() {
  auto* cpu = at::detail::getDefaultCPUGenerator().get<at::CPUGeneratorImpl>();
  const std::scoped_lock lock(cpu->mutex_);
  const auto engine = cpu->engine().data();
  return engine.seed_ == startup_seed && engine.next_ != 0;
}

}  // namespace lockstep::detail
