#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/core/error.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Decides, once for each step, whether buckets go to NCCL during backward. A kernel that some rank does not
/// answer blocks every call that waits for its GPU, so they go only if all ranks have begun their last
/// backward. A rank votes against as soon as it may wait for the others without having begun it.
class OverlapVote {
 public:
  /// `channel` is over Gloo, and serves nothing else.
  OverlapVote(std::shared_ptr<Channel> channel, int ranks) : channel_(std::move(channel)), ranks_(ranks) {}

  /// All ranks open the same votes.
  void open() {
    decline();
    is_open_ = true;
  }

  /// Returns false if this rank has voted already.
  bool approve() { return cast(true); }

  /// Does nothing if this rank has voted already.
  void decline() noexcept {
    try {
      cast(false);
    } catch (const Error&) {  // NOLINT(bugprone-empty-catch): the next collective throws it again.
    }
  }

  /// After `approve`. Waits for the other ranks' votes.
  bool is_unanimous() {
    pending_.wait();
    return std::count(votes_.const_data_ptr<std::uint8_t>(), votes_.const_data_ptr<std::uint8_t>() + ranks_,
                      0) == 0;
  }

  std::int64_t count() const { return channel_->begun(); }

 private:
  /// An all-to-all takes one round, where Gloo's all-reduce takes two for each rank.
  bool cast(bool in_favour) {
    if (!std::exchange(is_open_, false)) return false;
    const auto own = at::empty({ranks_}, at::kByte);
    std::fill_n(own.mutable_data_ptr<std::uint8_t>(), ranks_, in_favour);
    votes_ = at::empty({ranks_}, at::kByte);
    const std::vector<std::int64_t> one_each(ranks_, 1);
    pending_ = channel_->all_to_all(votes_, own, one_each, one_each);
    return true;
  }

  std::shared_ptr<Channel> channel_;
  int ranks_;
  bool is_open_ = false;
  at::Tensor votes_;
  Pending pending_;
};

inline void decline_overlap(const GroupState& group) noexcept {
  if (group.overlap_vote) group.overlap_vote->decline();
}

}  // namespace lockstep::detail
