// Puts the simulator in LibTorch's slots for CUDA, which a CPU-only build leaves open.
#include <ATen/detail/CUDAHooksInterface.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <chrono>

#include "gpu/simulator/generator.hpp"
#include "gpu/simulator/memory.hpp"
#include "gpu/simulator/nccl.hpp"
#include "gpu/simulator/operators.hpp"

namespace simulator {
namespace {

using c10::Device;
using c10::DeviceIndex;
using c10::Stream;

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
  bool was_asked = false;
};

Event& event_at(void* event) { return *static_cast<Event*>(event); }

struct Guard final : c10::impl::DeviceGuardImplInterface {
  c10::DeviceType type() const override { return c10::kCUDA; }
  DeviceIndex deviceCount() const noexcept override { return static_cast<DeviceIndex>(device_count()); }
  Device getDevice() const override { return device_at(-1); }
  void setDevice(Device device) const override { current_device() = device_at(device.index()).index(); }
  void uncheckedSetDevice(Device device) const noexcept override { current_device() = device.index(); }
  Device exchangeDevice(Device device) const override {
    return {c10::kCUDA, std::exchange(current_device(), device_at(device.index()).index())};
  }

  Stream getStream(Device device) const override { return current_stream(device); }
  Stream getDefaultStream(Device device) const override {
    return Stream(Stream::DEFAULT, device_at(device.index()));
  }
  Stream getStreamFromGlobalPool(Device device, bool high_priority) const override {
    return stream_from_pool(device, high_priority);
  }
  Stream exchangeStream(Stream next) const override {
    return Stream(Stream::UNSAFE, next.device(),
                  std::exchange(current_stream_id(next.device_index()), next.id()));
  }
  void recordDataPtrOnStream(const c10::DataPtr& data, const Stream& stream) const override {
    record_stream(data, stream);
  }

  void record(void** event, const Stream& stream, DeviceIndex, c10::EventFlag) const override {
    throw_if_broken();
    if (*event == nullptr) *event = new Event();
    event_at(*event) = {clock_of(key_of(stream)), std::chrono::steady_clock::now()};
  }
  void block(void* event, const Stream& stream) const override {
    if (event != nullptr) make_stream_wait(stream, event_at(event).clock);
  }
  /// CUDA's ends by setting this thread's device again, which makes a context there.
  void destroyEvent(void* event, DeviceIndex) const noexcept override {
    if (event == nullptr) return;
    delete &event_at(event);
    make_context(current_device());
  }
  double elapsedTime(void* start, void* end, DeviceIndex) const override {
    TORCH_CHECK(queryEvent(start) && queryEvent(end), "CUDA error: device not ready (simulated)");
    return std::chrono::duration<double, std::milli>(event_at(end).time - event_at(start).time).count();
  }

  /// The device is as far behind as it may be: nothing has ended that the host has not waited for. Only
  /// for one who keeps asking does it catch up, as far as its collectives let it.
  bool queryEvent(void* event) const override {
    if (event == nullptr || has_ended(event_at(event).clock)) return true;
    return std::exchange(event_at(event).was_asked, true) &&
           std::ranges::all_of(event_at(event).clock.collectives, [](const auto& collective) {
             return collective.second.wait_for(std::chrono::seconds(0)) == std::future_status::ready;
           });
  }
  bool queryStream(const Stream& stream) const override { return has_ended(clock_of(key_of(stream))); }

  void synchronizeEvent(void* event) const override {
    if (event != nullptr) make_host_wait(event_at(event).clock);
  }
  void synchronizeStream(const Stream& stream) const override { make_host_wait(clock_of(key_of(stream))); }
  void synchronizeDevice(DeviceIndex index) const override {
    make_host_wait(clock_of_device(device_at(index).index()));
  }

  static bool has_ended(const Clock& clock) {
    throw_if_broken();
    const auto host = host_clock();
    return std::ranges::all_of(clock.ticks,
                               [&](const auto& tick) { return host.covers({tick.first, tick.second}); });
  }
};

struct Hooks final : at::CUDAHooksInterface {
  void init() const override {}
  bool isBuilt() const override { return true; }
  bool isAvailable() const override { return true; }
  bool hasCUDA() const override { return true; }
  int getNumGPUs() const override { return device_count(); }
  DeviceIndex deviceCount() const override { return static_cast<DeviceIndex>(device_count()); }
  DeviceIndex getCurrentDevice() const override { return current_device(); }
  bool hasPrimaryContext(DeviceIndex index) const override { return has_context(index); }
  const at::Generator& getDefaultGenerator(DeviceIndex index) const override {
    return default_generator(index);
  }
  at::Generator getNewGenerator(DeviceIndex index) const override {
    return at::make_generator<Generator>(device_at(index));
  }
  c10::Allocator* getPinnedMemoryAllocator() const override { return pinned_allocator(); }
  bool isPinnedPtr(const void* data) const override { return is_pinned(data); }
  void deviceSynchronize(DeviceIndex index) const override { immortal<Guard>().synchronizeDevice(index); }
};

[[maybe_unused]] const bool installed = [] {
  if (device_count() == 0) return false;
  at::CUDAHooksRegistry()->Register("CUDAHooks", [](at::CUDAHooksArgs) { return std::make_unique<Hooks>(); });
  c10::impl::registerDeviceGuard(c10::kCUDA, &immortal<Guard>());
  c10::SetAllocator(c10::kCUDA, device_allocator());
  register_operators();
  catch_host_accesses();
  stand_in_for_nccl();
  return true;
}();

}  // namespace
}  // namespace simulator
