#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>

#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <fmt/format.h>

#include <string>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE std::vector<std::string> enable_full_determinism(const DeterminismOptions& options) {
  detail::require(options.threads >= 1, "enable_full_determinism: threads is {}; give 1 or more",
                  options.threads);
  std::vector<std::string> too_late;
  if (options.cuda_launch_blocking && !detail::make_launches_block())
    too_late.push_back(fmt::format("{}=1", detail::launch_blocking_variable));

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
