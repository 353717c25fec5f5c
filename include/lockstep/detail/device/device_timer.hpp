#pragma once

#include <lockstep/detail/device/streams.hpp>

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <chrono>
#include <concepts>
#include <optional>

namespace lockstep::detail {

/// Times a stretch of a device's work. A GPU needs events for that: the host's own wait would include all
/// the kernels that it was ahead of.
class DeviceTimer {
 public:
  explicit DeviceTimer(c10::Device device) : device_(device) {
    if (!device.is_cpu()) mark(start_);
  }

  void stop() {
    if (!device_.is_cpu()) mark(end_);
  }

  /// Once the host has waited for the device. On a CPU, the time until now.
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
