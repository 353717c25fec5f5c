#pragma once

#include <lockstep/comm/detail/activity.hpp>
#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/hosts.hpp>

#include <c10/core/Device.h>

#include <atomic>
#include <cstdint>
#include <memory>
#include <thread>

namespace lockstep::detail {

class OverlapVote;

/// What the handles of one group share.
struct GroupState {
  int rank = 0;
  int size = 1;
  int local_rank = 0;
  int local_size = 1;
  Hosts hosts{};
  c10::Device device = c10::kCPU;
  std::shared_ptr<Activity> activity = std::make_shared<Activity>();
  std::atomic<bool> interrupted = false;  ///< True if a run was paused, and has not gone on.
  /// True if this rank has had a reason to pause. No later loop on the group trains.
  std::atomic<bool> must_pause = false;
  std::thread::id launch_thread{};  ///< The thread on which `launch` runs its function, if it does.
  bool host_keeps_signals = false;
  std::atomic<int> data_parallels = 0;  ///< Live `DataParallel`s, which share the step channel.
  /// The step channel's collectives that dropped steps began. If ranks differ in this, later ones would pair
  /// wrongly.
  std::atomic<std::int64_t> abandoned_collectives = 0;
  /// True if, at the latest collective call, some ranks had sent buckets that others had not.
  bool step_channel_is_uneven = false;
  /// True if the ranks' weights or optimizer options differed when they were last compared.
  bool replicas_differ = false;

  // A group of one has no channels.
  std::shared_ptr<Channel> host_channel{};
  std::shared_ptr<Channel> device_channel{};
  std::shared_ptr<Channel> step_channel{};
  std::shared_ptr<OverlapVote> overlap_vote{};  ///< Set on NCCL.
};

}  // namespace lockstep::detail
