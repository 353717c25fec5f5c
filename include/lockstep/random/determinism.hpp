#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/random/seed.hpp>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <torch/cuda.h>

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

struct DeterminismOptions {
  /// Compute threads. Their number changes the order of sums, and so the bits.
  int threads = 1;
  /// An operator with no deterministic form warns, where it would throw.
  bool warn_only = false;
  /// Sets CUDA_LAUNCH_BLOCKING, which on current CUDA only costs speed.
  bool cuda_launch_blocking = false;
  /// `torch::empty` holds NaN, so that reading it by mistake repeats too.
  bool fill_uninitialized_memory = true;
  /// Calls `set_seed`.
  std::optional<std::uint64_t> seed{};
};

namespace detail {

inline bool cuda_has_started() {
  for (std::size_t index = 0; index < static_cast<std::uint8_t>(torch::cuda::device_count()); ++index) {
    if (at::detail::getCUDAHooks().hasPrimaryContext(static_cast<c10::DeviceIndex>(index))) return true;
  }
  return false;
}

/// Sets the variables that CUDA reads once, and returns those that came too late.
inline std::vector<std::string> set_cuda_environment(bool launch_blocking, bool cuda_started) {
  std::vector<std::string> too_late;
  const auto ensure = [&](const char* name, std::initializer_list<const char*> accepted) {
    const char* value = std::getenv(name);
    if (value != nullptr && std::count(accepted.begin(), accepted.end(), std::string_view(value)) > 0) return;
    ::setenv(name, *accepted.begin(), 1);
    if (cuda_started) too_late.push_back(fmt::format("{}={}", name, *accepted.begin()));
  };
  ensure("CUBLAS_WORKSPACE_CONFIG", {":4096:8", ":16:8"});
  if (launch_blocking) ensure("CUDA_LAUNCH_BLOCKING", {"1"});
  return too_late;
}

}  // namespace detail

/// Makes LibTorch's kernels repeat bit for bit, in the whole process. Call it before any computation.
/// Warns of each setting that may have come too late to take effect, and returns them.
inline std::vector<std::string> enable_full_determinism(const DeterminismOptions& options = {}) {
  detail::require(options.threads >= 1, "enable_full_determinism: threads is {}; give 1 or more",
                  options.threads);
  auto too_late = detail::set_cuda_environment(options.cuda_launch_blocking, detail::cuda_has_started());

  auto& context = at::globalContext();
  context.setDeterministicAlgorithms(true, options.warn_only);
  context.setDeterministicFillUninitializedMemory(options.fill_uninitialized_memory);
  context.setDeterministicCuDNN(true);
  context.setBenchmarkCuDNN(false);
  context.setDeterministicMkldnn(true);

  at::set_num_threads(options.threads);
  if (at::get_num_threads() != options.threads) {
    too_late.push_back(fmt::format("OMP_NUM_THREADS={}", options.threads));
  }
  if (options.seed) set_seed(*options.seed);

  for (const auto& setting : too_late) {
    detail::warn(
        "enable_full_determinism: called too late to be sure of {}; call it at the top of main, or set that "
        "in the environment",
        setting);
  }
  return too_late;
}

}  // namespace lockstep
