#pragma once

#include <lockstep/model/detail/device.hpp>

#include <c10/core/Device.h>
#include <c10/core/Event.h>

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <memory>
#include <mutex>

namespace lockstep::detail {

/// Tells whether a GPU had passed a point in its work before any rank could have aborted NCCL. An aborted
/// kernel can send garbage to a rank that knows of no failure yet. So ranks abort only `abort_delay` after a
/// failure, and whatever ends that soon after a rank has found none is sound. Any thread may use this.
class Fences {
 public:
  using Clock = std::chrono::steady_clock;

  static constexpr std::chrono::seconds abort_delay{1};

  struct Fence {
    c10::Event event;
    bool is_cleared = false;
  };

  /// After all that the GPU's current stream has been given. Only the latest fence is watched.
  std::shared_ptr<const Fence> place(c10::Device gpu) {
    const auto fence = std::make_shared<Fence>(Fence{c10::Event(gpu.type())});
    fence->event.record(current_stream(gpu));
    const std::scoped_lock lock(mutex_);
    latest_ = fence;
    return fence;
  }

  /// The job had not failed at that time.
  void note_sound(Clock::time_point time) {
    const std::scoped_lock lock(mutex_);
    sound_at_ = time;
  }

  /// Call often, from a thread that may be bound to the GPU.
  void poll() {
    std::unique_lock lock(mutex_);
    const auto fence = latest_.lock();
    if (!fence || fence->is_cleared) return;
    lock.unlock();
    bool is_passed = false;
    ignoring_device_errors([&] {
      bind_thread_to(fence->event.device());
      is_passed = fence->event.query();
    });
    lock.lock();
    fence->is_cleared = is_passed && Clock::now() < sound_at_ + abort_delay;
    changed_.notify_all();
  }

  /// Waits for the answer: while the job is sound, for some seconds.
  bool has_cleared(const Fence& fence) {
    std::unique_lock lock(mutex_);
    const auto deadline = Clock::now() + std::chrono::seconds(10);
    while (!fence.is_cleared && Clock::now() < std::min(deadline, sound_at_ + 2 * abort_delay))
      changed_.wait_for(lock, abort_delay / 4.0);
    return fence.is_cleared;
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::weak_ptr<Fence> latest_;
  Clock::time_point sound_at_{};
};

}  // namespace lockstep::detail
