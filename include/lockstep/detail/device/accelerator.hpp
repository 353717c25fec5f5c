// The one place that names the accelerator. All else asks only whether a device is the CPU.
#pragma once

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <c10/core/Device.h>
#include <torch/cuda.h>

#ifdef USE_C10D_NCCL
#include <ATen/cuda/CUDAContextLight.h>
#endif

#include <cstdlib>
#include <string>
#include <string_view>

namespace lockstep::detail {

inline c10::Device gpu_at(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

inline int gpu_count() { return static_cast<int>(torch::cuda::device_count()); }

inline std::string device_kind(c10::Device device) {
  return c10::DeviceTypeName(device.type(), /*lower_case=*/true);
}

/// Stored in checkpoints, so the wording never changes.
inline std::string device_model(c10::Device device) {
#ifdef USE_C10D_NCCL
  if (device.is_cuda()) return at::cuda::getDeviceProperties(device.index())->name;
#endif
  return device.is_cpu() ? "CPU with " + at::get_cpu_capability() : c10::DeviceTypeName(device.type());
}

/// As "9.0". Empty for a CPU.
inline std::string compute_capability([[maybe_unused]] c10::Device device) {
#ifdef USE_C10D_NCCL
  if (device.is_cuda()) {
    const auto* properties = at::cuda::getDeviceProperties(device.index());
    return std::to_string(properties->major) + '.' + std::to_string(properties->minor);
  }
#endif
  return {};
}

/// Equal for two processes of one host if they have the same GPU, whatever each can see.
inline std::string gpu_identity(c10::Device gpu) {
#ifdef USE_C10D_NCCL
  const auto& uuid = at::cuda::getDeviceProperties(gpu.index())->uuid;
  return {uuid.bytes, sizeof uuid.bytes};
#else
  return gpu.str();
#endif
}

inline bool gpu_has_started() {
  for (int index = 0; index < gpu_count(); ++index) {
    if (at::detail::getCUDAHooks().hasPrimaryContext(gpu_at(index).index())) return true;
  }
  return false;
}

inline constexpr const char* launch_blocking_variable = "CUDA_LAUNCH_BLOCKING";

/// False if that comes too late, as CUDA reads the variable once.
inline bool make_launches_block() {
  const char* value = std::getenv(launch_blocking_variable);
  if (value != nullptr && std::string_view(value) == "1") return true;
  ::setenv(launch_blocking_variable, "1", 1);
  return !gpu_has_started();
}

}  // namespace lockstep::detail
