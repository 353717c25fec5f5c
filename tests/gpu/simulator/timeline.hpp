// Devices, streams, and what is ordered before what. Kernels run at once, so a race cannot show by itself;
// each stream has a vector clock instead, which tells whether a real device could have run two out of order.
#pragma once

#include <c10/core/Device.h>
#include <c10/core/Stream.h>

#include <cstdint>
#include <functional>
#include <future>
#include <map>
#include <mutex>
#include <string>
#include <utility>

#include "gpu/simulator/simulator.hpp"

namespace simulator {

inline constexpr int most_devices = 8;

/// Threads outlive static destructors, so no state here is ever destroyed.
template <class State>
State& immortal() {
  static auto* state = new State();
  return *state;
}

int device_count();
/// A negative index means this thread's current device.
c10::Device device_at(c10::DeviceIndex index);
c10::DeviceIndex& current_device();
c10::StreamId& current_stream_id(c10::DeviceIndex index);
c10::Stream current_stream(c10::Device device);
/// As on CUDA: 32 of each priority for each device, handed out in turn.
c10::Stream stream_from_pool(c10::Device device, bool high_priority);

void make_context(c10::DeviceIndex index);
bool has_context(c10::DeviceIndex index);
void throw_if_broken();
[[noreturn]] void report_fault(const std::string& text);
void count(const std::function<void(Counts&)>& change);

using StreamKey = std::pair<c10::DeviceIndex, c10::StreamId>;

inline StreamKey key_of(const c10::Stream& stream) { return {stream.device_index(), stream.id()}; }

/// One piece of work on a stream.
struct Tick {
  StreamKey stream;
  std::int64_t number = 0;
};

/// The work that is sure to have ended by some point.
struct Clock {
  std::map<StreamKey, std::int64_t> ticks{};
  /// The latest collective of each stream. Unlike a kernel, it may still be running.
  std::map<StreamKey, std::shared_future<void>> collectives{};

  bool covers(const Tick& tick) const;
  void join(const Clock& other);
  /// Blocks the calling thread. That is no wait of the program's: it stands for the device's being busy.
  void await_collectives() const;
};

/// Queues work on a stream, and returns the stream's clock with that work. A collective gives its `end`.
Clock enqueue(const c10::Stream& stream, const std::shared_future<void>& end = {});
/// Includes all that the host has waited for.
Clock clock_of(StreamKey stream);
Clock clock_of_device(c10::DeviceIndex index);
Clock host_clock();
void make_stream_wait(const c10::Stream& stream, const Clock& clock);
void make_host_wait(const Clock& clock);

}  // namespace simulator
