#pragma once

#include <lockstep/detail/watchdog/activity.hpp>

#include <c10/core/Device.h>

#include <atomic>
#include <memory>

namespace lockstep::detail {

class Channel;

/// What the handles of one group share.
struct GroupState {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  c10::Device device = c10::kCPU;
  std::shared_ptr<Activity> activity = std::make_shared<Activity>();
  std::atomic<bool> interrupted = false;
  std::atomic<int> data_parallels = 0;  ///< Those that are alive, and so share the step channel.
  // A group of one has no channels.
  std::shared_ptr<Channel> host_channel{};
  std::shared_ptr<Channel> device_channel{};
  std::shared_ptr<Channel> step_channel{};
};

}  // namespace lockstep::detail
