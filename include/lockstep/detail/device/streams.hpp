#pragma once

#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/Stream.h>
#include <c10/core/impl/VirtualGuardImpl.h>
#include <c10/util/Exception.h>
#include <c10/util/FunctionRef.h>

#include <mutex>
#include <unordered_map>

namespace lockstep::detail {

inline c10::Stream current_stream(c10::Device gpu) {
  return c10::impl::VirtualGuardImpl(gpu.type()).getStream(gpu);
}

/// One for each GPU, since the pool is small, and the allocator caches memory by stream.
inline c10::Stream copy_stream(c10::Device gpu) {
  static std::mutex mutex;
  static std::unordered_map<c10::Device, c10::Stream> streams;
  const std::scoped_lock lock(mutex);
  if (!streams.contains(gpu))
    streams.emplace(gpu, c10::impl::VirtualGuardImpl(gpu.type()).getStreamFromGlobalPool(gpu));
  return streams.at(gpu);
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

/// For a thread of ours. Its device would be GPU 0, where even destroying an event makes a context.
inline void bind_thread_to(c10::Device device) {
  if (!device.is_cpu()) c10::impl::VirtualGuardImpl(device.type()).uncheckedSetDevice(device);
}

/// For device work in a destructor. A GPU's errors are sticky, so the next call throws this one again.
inline void ignoring_device_errors(c10::function_ref<void()> work) noexcept {
  try {
    work();
  } catch (const c10::Error&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace lockstep::detail
