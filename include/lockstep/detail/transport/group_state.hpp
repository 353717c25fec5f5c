#pragma once

#include <lockstep/detail/loading/used_stream.hpp>
#include <lockstep/detail/watchdog/activity.hpp>

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <vector>

namespace lockstep::detail {

class Channel;
class ModelOptimizers;

/// What the handles of one group share.
struct GroupState {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  c10::Device device = c10::kCPU;
  std::shared_ptr<Activity> activity = std::make_shared<Activity>();
  std::atomic<bool> interrupted = false;
  bool host_keeps_signals = false;
  std::atomic<int> data_parallels = 0;  ///< Those that are alive, and so share the step channel.
  /// Of the step channel, by steps that were dropped. If ranks differ in this, later ones would pair wrongly.
  std::atomic<std::int64_t> abandoned_collectives = 0;
  /// Whether, at the latest collective call, some ranks had sent buckets that others had not.
  bool step_channel_is_uneven = false;
  /// By optimizer, so that a checkpoint finds where its state is.
  std::map<const void*, std::weak_ptr<ModelOptimizers>> model_optimizers{};
  bool has_sharded_optimizers = false;
  std::vector<UsedStream> used_streams{};
  bool warned_of_stream = false;

  // A group of one has no channels.
  std::shared_ptr<Channel> host_channel{};
  std::shared_ptr<Channel> device_channel{};
  std::shared_ptr<Channel> step_channel{};
};

}  // namespace lockstep::detail
