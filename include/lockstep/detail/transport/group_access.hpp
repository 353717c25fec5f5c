#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/device/streams.hpp>
#include <lockstep/detail/transport/channel.hpp>
#include <lockstep/detail/watchdog/activity.hpp>

#include <algorithm>
#include <cstdint>
#include <memory>

namespace lockstep::detail {

/// For the training step alone, so that a stray collective can never pair with gradients.
inline Channel& step_channel(const Group& group) {
  require<UsageError>(group.size() > 1, "Group: a group of one has no channel; skip the collective");
  return *state_of(group).step_channel;
}

inline void note_step(const Group& group, std::int64_t step) { state_of(group).activity->step = step; }

/// Makes `launch` return interrupted_status on every rank, unless the job fails.
inline void mark_interrupted(const Group& group) { state_of(group).interrupted = true; }

/// Labels a scope of the main thread for failure reports. `label` must be a literal. All ranks must make a
/// collective call of the Group under the same label.
class ActivityScope {
 public:
  ActivityScope(const Group& group, const char* label)
      : activity_(state_of(group).activity), outer_(activity_->label.exchange(label)) {}
  ActivityScope(const ActivityScope&) = delete;
  ActivityScope& operator=(const ActivityScope&) = delete;
  ~ActivityScope() { activity_->label = outer_; }

 private:
  std::shared_ptr<Activity> activity_;
  const char* outer_;
};

/// Collective. Throws unless all that the ranks' devices were given has ended, with no rank's NCCL aborted: a
/// rank that aborts can send garbage to one that does not yet know of the failure.
inline void require_sound_results(const Group& group) {
  if (group.size() == 1 || !step_channel(group).is_nccl()) return;
  wait_for_device(group.device());
  group.barrier();
}

/// Collective.
inline void require_clear_step_channel(const Group& group) {
  const auto counts = group.all_gather(state_of(group).abandoned_collectives.load());
  require<GroupError>(std::ranges::count(counts, counts[0]) == group.size(),
                      "Group: an earlier loop was left before its update, with gradients sent by only some "
                      "ranks; start the job again, or call steps() on that Run before it is destroyed");
}

}  // namespace lockstep::detail
