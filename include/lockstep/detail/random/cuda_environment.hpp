#pragma once

#include <ATen/Context.h>
#include <fmt/format.h>
#include <torch/cuda.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstdlib>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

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

}  // namespace lockstep::detail
