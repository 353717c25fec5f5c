// The one place that names the accelerator. All else asks only whether a device is the CPU.
#pragma once

#include <ATen/Context.h>
#include <ATen/Version.h>
#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/Exception.h>
#include <c10/util/FunctionRef.h>
#include <torch/cuda.h>

#include <chrono>
#include <concepts>
#include <cstdlib>
#include <exception>
#include <map>
#include <mutex>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

// CMake defines this for a CUDA LibTorch. One that has NCCL is such a build too, unless it is for ROCm.
#if !defined(LOCKSTEP_CUDA) && defined(USE_C10D_NCCL) && !defined(USE_ROCM) && !defined(__HIP_PLATFORM_AMD__)
#define LOCKSTEP_CUDA
#endif

#ifdef LOCKSTEP_CUDA
#include <ATen/cuda/CUDAContextLight.h>
#endif

namespace lockstep::detail {

inline c10::Device gpu_at(int index) { return {c10::kCUDA, static_cast<c10::DeviceIndex>(index)}; }

inline int gpu_count() { return static_cast<int>(torch::cuda::device_count()); }

inline std::string device_kind(c10::Device device) {
  return c10::DeviceTypeName(device.type(), /*lower_case=*/true);
}

/// The device's model. Checkpoints store this text, so its wording never changes.
inline std::string device_model(c10::Device device) {
#ifdef LOCKSTEP_CUDA
  if (device.is_cuda()) return at::cuda::getDeviceProperties(device.index())->name;
#endif
  return device.is_cpu() ? "CPU with " + at::get_cpu_capability() : c10::DeviceTypeName(device.type());
}

/// A GPU's compute capability, as "9.0". Empty for a CPU.
inline std::string compute_capability([[maybe_unused]] c10::Device device) {
#ifdef LOCKSTEP_CUDA
  if (device.is_cuda()) {
    const auto* properties = at::cuda::getDeviceProperties(device.index());
    return std::to_string(properties->major) + '.' + std::to_string(properties->minor);
  }
#endif
  return {};
}

/// A text that is equal for two processes of one host if they have the same GPU, whatever each can see.
inline std::string gpu_identity(c10::Device gpu) {
#ifdef LOCKSTEP_CUDA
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

/// Makes kernel launches block. False if the call comes too late, as CUDA reads the variable once.
inline bool make_launches_block() {
  const char* value = std::getenv(launch_blocking_variable);
  if (value != nullptr && std::string_view(value) == "1") return true;
  ::setenv(launch_blocking_variable, "1", 1);
  return !gpu_has_started();
}

inline c10::Stream current_stream(c10::Device gpu) {
  return c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu);
}

enum class SideWork { copies, sums };

/// A stream beside the program's. Each GPU has one for each kind of work, since the pool is small, and the
/// allocator caches memory by stream. Sums have the priority of NCCL's kernels, which wait for them.
inline c10::Stream side_stream(c10::Device gpu, SideWork work) {
  static std::mutex mutex;
  static std::map<std::pair<c10::DeviceIndex, SideWork>, c10::Stream> streams;
  const std::scoped_lock lock(mutex);
  const std::pair key(gpu.index(), work);
  if (!streams.contains(key)) {
    streams.emplace(
        key, c10::impl::VirtualGuardImpl(gpu.type()).getStreamFromGlobalPool(gpu, work == SideWork::sums));
  }
  return streams.at(key);
}

/// What `later` is given from now on waits for what `earlier` has been given so far.
inline void order_streams(const c10::Stream& earlier, const c10::Stream& later) {
  c10::Event reached(earlier.device_type());
  reached.record(earlier);
  reached.block(later);
}

/// The host waits for the device's current stream.
inline void wait_for_device(c10::Device device) {
  if (!device.is_cpu()) current_stream(device).synchronize();
}

/// Sets the device of a thread that we start. The default is GPU 0, where even destroying an event makes a
/// context.
inline void bind_thread_to(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).uncheckedSetDevice(device);
}

/// Runs device work in a destructor. A GPU's errors are sticky, so the next call throws this one again.
inline void ignoring_device_errors(c10::function_ref<void()> work) noexcept {
  try {
    work();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

/// The message, without the stack trace that LibTorch appends.
inline std::string message_of(const std::exception& error) {
  const auto* from_torch = dynamic_cast<const c10::Error*>(&error);
  return from_torch != nullptr ? from_torch->what_without_backtrace() : error.what();
}

/// Times a span of a device's work. A GPU needs events for that: the host's own wait would include all
/// the kernels that it was ahead of.
class DeviceTimer {
 public:
  explicit DeviceTimer(c10::Device device) : device_(device) {
    if (!device.is_cpu()) mark(start_);
  }

  void stop() {
    if (!device_.is_cpu()) mark(end_);
  }

  /// The elapsed time, once the host has waited for the device. On a CPU, the time until now.
  double seconds() const {
    if (device_.is_cpu()) return std::chrono::duration<double>(Clock::now() - host_start_).count();
    return start_->elapsedTime(*end_) / 1000;
  }

 private:
  using Clock = std::chrono::steady_clock;

  /// Older versions of LibTorch have only the second name, and newer ones deprecate it.
  template <std::same_as<c10::EventFlag> Flag = c10::EventFlag>
  static Flag timing_flag() {
    if constexpr (requires { Flag::TIMING; })
      return Flag::TIMING;
    else
      return Flag::BACKEND_DEFAULT;
  }

  void mark(std::optional<c10::Event>& event) const {
    event.emplace(device_.type(), timing_flag()).record(current_stream(device_));
  }

  c10::Device device_;
  Clock::time_point host_start_ = Clock::now();
  std::optional<c10::Event> start_, end_;
};

}  // namespace lockstep::detail
