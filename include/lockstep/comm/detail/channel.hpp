#pragma once

#include <lockstep/comm/detail/hosts.hpp>
#include <lockstep/comm/options.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <fmt/format.h>

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>
#include <string>
#include <string_view>
#include <thread>
#include <typeinfo>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A collective under way. Dropping it neither waits nor cancels.
class [[nodiscard]] Pending {
 public:
  Pending() = default;
  Pending(std::function<bool()> done, std::function<void()> finish)
      : done_(std::move(done)), finish_(std::move(finish)) {}
  Pending(Pending&& other) noexcept { *this = std::move(other); }
  Pending& operator=(Pending&& other) noexcept {
    done_ = std::exchange(other.done_, nullptr);
    finish_ = std::exchange(other.finish_, nullptr);
    return *this;
  }

  /// True if `wait` is known to depend on no other rank. NCCL is never asked.
  bool done() const { return !done_ || done_(); }

  /// Throws a GroupError that names the cause if the job fails first. On NCCL only the stream waits.
  void wait() {
    done_ = nullptr;
    if (finish_) std::exchange(finish_, nullptr)();
  }

 private:
  std::function<bool()> done_;
  std::function<void()> finish_;
};

/// Asynchronous collectives on contiguous 1-D tensors that own their memory. They run in the order of the
/// calls, which may come from any one thread at a time. Nothing checks that the ranks' calls match.
class Channel {
 public:
  Channel() = default;
  Channel(const Channel&) = delete;
  Channel& operator=(const Channel&) = delete;
  virtual ~Channel() = default;

  /// On NCCL the collectives are kernels, and a first use of each kind waits for the other ranks.
  virtual bool is_nccl() const = 0;
  virtual std::int64_t begun() const = 0;
  /// Throws GroupError if the job has failed. An aborted kernel of NCCL's ends as if all were well, so call
  /// this between the host's wait and any use of the results.
  virtual void require_sound() const = 0;
  virtual bool has_failed() const = 0;
  /// Returns a test of whether all that `device` has been given so far has ended, before any rank can have
  /// aborted NCCL. The test may wait for some seconds, and only the latest can succeed. Empty on Gloo.
  virtual std::function<bool()> fence(c10::Device device) = 0;

  Pending all_reduce(const at::Tensor& tensor) { return all_reduce(tensor, Reduce::sum); }
  virtual Pending all_reduce(const at::Tensor& tensor, Reduce reduce) = 0;
  virtual Pending broadcast(const at::Tensor& tensor, int root) = 0;
  /// `in` has the same size on every rank. It may be this rank's part of `out`.
  virtual Pending all_gather(const at::Tensor& out, const at::Tensor& in) = 0;
  /// The splits count elements, by rank, and may be 0.
  virtual Pending all_to_all(const at::Tensor& out, const at::Tensor& in,
                             std::vector<std::int64_t> out_splits, std::vector<std::int64_t> in_splits) = 0;
};

/// The label of an update. Deadlock detection relies on a rank making no Group call in it while
/// collectives of the step channel are pending.
inline constexpr const char* update_activity = "update";

/// The label of a wait for the OverlapVote.
inline constexpr const char* vote_activity = "backward";

inline constexpr const char* nccl_start_activity = "the start of NCCL";

/// What a rank tells the launcher that has started it on its own host. All zeros at first.
struct RankNotes {
  std::atomic<std::int64_t> step;
  std::atomic<std::int64_t>
      beats;                   ///< Rises after a failure, for as long as the watchdog lets the rank live.
  std::atomic<bool> is_final;  ///< True if its failure would only come again after a restart.
};

/// What a rank is doing, for failure reports. Its main thread writes this, and its watchdog reads it.
struct Activity {
  std::atomic<const char*> label{""};
  std::atomic<std::int64_t> step{-1};
  std::atomic<bool> waits_for_turn{false};  ///< In `main_first`.
  /// How long the latest step took, in a loop that can save after a failure. Else 0.
  std::atomic<std::chrono::milliseconds> step_time{std::chrono::milliseconds(0)};
  std::atomic<int> exit_delays{0};
  std::atomic<RankNotes*> notes{nullptr};
};

/// While this lives, a failure of the job does not make the watchdog end the process.
class ExitDelay {
 public:
  explicit ExitDelay(Activity& activity) : activity_(activity) { ++activity_.exit_delays; }
  ExitDelay(const ExitDelay&) = delete;
  ExitDelay& operator=(const ExitDelay&) = delete;
  ~ExitDelay() { --activity_.exit_delays; }

 private:
  Activity& activity_;
};

inline std::string describe_activity(std::string_view label, std::int64_t step) {
  return fmt::format("in {}{}", label.empty() ? "the program's own code" : label,
                     step >= 0 ? fmt::format(" at step {}", step) : "");
}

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
