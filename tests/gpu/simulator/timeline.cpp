#include "gpu/simulator/timeline.hpp"

#include <c10/util/Exception.h>
#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdio>
#include <cstdlib>

namespace simulator {
namespace {

struct Timeline {
  std::mutex mutex;
  std::map<StreamKey, Clock> streams;
  Clock host;
  Counts counts;
  std::map<std::pair<c10::DeviceIndex, bool>, c10::StreamId> taken_from_pool;
  std::array<std::atomic<bool>, most_devices> contexts{};
  std::atomic<bool> broken = false;
};

Timeline& timeline() { return immortal<Timeline>(); }

}  // namespace

int device_count() {
  static const int devices = [] {
    const char* text = std::getenv("LOCKSTEP_SIMULATED_GPUS");
    return text == nullptr ? 0 : std::clamp(std::stoi(text), 0, most_devices);
  }();
  return devices;
}

c10::Device device_at(c10::DeviceIndex index) {
  TORCH_CHECK(index < device_count(), "CUDA error: invalid device ordinal (simulated)");
  return {c10::kCUDA, index < 0 ? current_device() : index};
}

c10::DeviceIndex& current_device() {
  thread_local c10::DeviceIndex index = 0;
  return index;
}

c10::StreamId& current_stream_id(c10::DeviceIndex index) {
  thread_local std::array<c10::StreamId, most_devices> ids{};
  return ids.at(device_at(index).index());
}

c10::Stream current_stream(c10::Device device) {
  return c10::Stream(c10::Stream::UNSAFE, device_at(device.index()), current_stream_id(device.index()));
}

c10::Stream stream_from_pool(c10::Device device, bool high_priority) {
  constexpr c10::StreamId pool_size = 32;
  device = device_at(device.index());
  const std::scoped_lock lock(timeline().mutex);
  ++timeline().counts.streams_taken;
  const auto turn = timeline().taken_from_pool[{device.index(), high_priority}]++ % pool_size;
  return c10::Stream(c10::Stream::UNSAFE, device, 1 + turn + (high_priority ? pool_size : 0));
}

void make_context(c10::DeviceIndex index) { timeline().contexts.at(index) = true; }
bool has_context(c10::DeviceIndex index) { return timeline().contexts.at(index); }

void break_device() { timeline().broken = true; }

void throw_if_broken() {
  TORCH_CHECK(!timeline().broken, "CUDA error: device-side assert triggered (simulated)");
}

void report_fault(const std::string& text) {
  fmt::print(stderr, "simulated GPU: {}\n", text);
  std::_Exit(fault_status);
}

void count(const std::function<void(Counts&)>& change) {
  const std::scoped_lock lock(timeline().mutex);
  change(timeline().counts);
}

Counts counts() {
  const std::scoped_lock lock(timeline().mutex);
  return timeline().counts;
}

bool Clock::covers(const Tick& tick) const {
  const auto known = ticks.find(tick.stream);
  return known != ticks.end() && known->second >= tick.number;
}

void Clock::join(const Clock& other) {
  for (const auto& [stream, number] : other.ticks) {
    if (covers({stream, number})) continue;
    ticks[stream] = number;
    if (other.collectives.contains(stream)) collectives[stream] = other.collectives.at(stream);
  }
}

void Clock::await_collectives() const {
  for (const auto& [stream, end] : collectives) end.wait();
}

Clock enqueue(const c10::Stream& stream, const std::shared_future<void>& end) {
  throw_if_broken();
  make_context(stream.device_index());
  const std::scoped_lock lock(timeline().mutex);
  auto& clock = timeline().streams[key_of(stream)];
  clock.join(timeline().host);
  ++clock.ticks[key_of(stream)];
  if (end.valid()) clock.collectives[key_of(stream)] = end;
  return clock;
}

Clock clock_of(StreamKey stream) {
  const std::scoped_lock lock(timeline().mutex);
  auto clock = timeline().streams[stream];
  clock.join(timeline().host);
  return clock;
}

Clock clock_of_device(c10::DeviceIndex index) {
  const std::scoped_lock lock(timeline().mutex);
  Clock all;
  for (const auto& [stream, clock] : timeline().streams) {
    if (stream.first == index) all.join(clock);
  }
  return all;
}

Clock host_clock() {
  const std::scoped_lock lock(timeline().mutex);
  return timeline().host;
}

void make_stream_wait(const c10::Stream& stream, const Clock& clock) {
  throw_if_broken();
  const std::scoped_lock lock(timeline().mutex);
  timeline().streams[key_of(stream)].join(clock);
}

void make_host_wait(const Clock& clock) {
  throw_if_broken();
  clock.await_collectives();
  const std::scoped_lock lock(timeline().mutex);
  ++timeline().counts.host_waits;
  timeline().host.join(clock);
}

}  // namespace simulator
