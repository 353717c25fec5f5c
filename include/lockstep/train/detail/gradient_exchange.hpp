#pragma once

#include <lockstep/comm/detail/activity.hpp>
#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/detail/overlap_vote.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/train/detail/buckets.hpp>
#include <lockstep/train/detail/gradient_stack.hpp>
#include <lockstep/train/detail/sharding.hpp>
#include <lockstep/train/detail/sum_route.hpp>
#include <lockstep/train/detail/tree_adder.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/tensor.h>
#include <c10/core/StreamGuard.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Adds up the ranks' gradient stacks into the bottom level of each, bucket by bucket.
///
/// Every rank issues the same collectives in the same order, however early or late its buckets become
/// ready. But for `all_reduce`, no collective does arithmetic, so the backend's algorithm cannot matter.
class GradientExchange {
 public:
  /// With `owners`, one for each parameter, a rank is left with the sums of its own only.
  GradientExchange(const Group& group, const GradientStack& stack, std::int64_t bucket_bytes,
                   bool full_determinism, const std::vector<int>& owners)
      : group_(group),
        stack_(stack),
        exact_(full_determinism),
        is_sharded_(!owners.empty()),
        algorithm_(choose_algorithm()) {
    if (group.size() == 1) return;
    for (std::size_t arena = 0; arena < stack.arenas().size(); ++arena) {
      if (is_sharded_) {
        const OwnedChunks chunks(stack, arena, owners, group.size());
        counted_elsewhere_.push_back(
            at::tensor(chunks.counted_by, at::kInt).ne(group.rank()).to(group.device()));
        cut_by_owners(buckets_, stack, arena, bucket_bytes, chunks);
      } else {
        cut_evenly(buckets_, stack, arena, bucket_bytes, group.size());
      }
    }
    std::ranges::stable_sort(buckets_, {}, &Bucket::parameters_needed);
    if (!is_sharded_ && algorithm_ != Algorithm::all_reduce) give_owners();
    pending_.resize(buckets_.size());
    if (step_channel(group).is_nccl()) stream_ = side_stream(group.device(), SideWork::sums);
  }

  GradientExchange(const GradientExchange&) = delete;
  GradientExchange& operator=(const GradientExchange&) = delete;

  ~GradientExchange() {
    state_of(group_).abandoned_collectives += collectives_;
    if (is_under_way()) ignoring_device_errors([&] { join_stream(); });
  }

  void begin(std::int64_t leaves) {
    has_approved_ = false;
    if (!exact_) leaves = group_.size();
    if (algorithm_ == Algorithm::all_reduce || leaves == leaves_) return;
    leaves_ = leaves;
    if (algorithm_ == Algorithm::tree) {
      route_ = route_of_sum(state_of(group_).hosts, group_.rank(), group_.size(), leaves);
      own_nodes_ = std::ssize(SumTree(leaves).nodes_in(share_of(leaves, group_.rank(), group_.size())));
    } else {
      route_.resize(1);
    }
    scratch_.assign(route_.size(), {});
  }

  /// From here on, this rank must come to `start_ready_buckets` for all parameters with no wait for another.
  void begin_last_backward() {
    // NCCL connects within a first call, which would hold up the backward.
    if (stream_ && has_finished_once_ && buckets_.size() > 1)
      has_approved_ = state_of(group_).overlap_vote->approve();
  }

  /// During backward: goes on with the buckets that hold nothing but the first `ready` parameters. On Gloo it
  /// stops where it would wait: another rank may send nothing until its update, and the user may put a
  /// collective of their own before that. On NCCL, only a stream waits.
  void start_ready_buckets(std::size_t ready) {
    if (buckets_.empty() || buckets_[0].parameters_needed > ready) return;
    if (!stream_ || wins_vote()) advance(buckets_.size(), ready, /*may_wait=*/stream_.has_value());
  }

  void start_all_buckets() { advance(buckets_.size(), stack_.parameters().size(), /*may_wait=*/true); }

  /// Waits for the buckets, which must all have started. Returns the squared norm of the whole sum, on the
  /// device.
  at::Tensor finish() {
    advance(buckets_.size() + stages(), 0, /*may_wait=*/true);
    for (auto& pending : pending_) pending.wait();
    join_stream();
    turn_ = 0;
    collectives_ = 0;
    has_finished_once_ = true;
    if (!is_sharded_) return stack_.squared_norm();
    // One rank gives each chunk's norm and the others give 0, so this sum does not round.
    return stack_.squared_norm([&](std::size_t arena, const at::Tensor& norms) {
      step_channel(group_).all_reduce(norms.masked_fill_(counted_elsewhere_[arena], 0)).wait();
    });
  }

  bool is_under_way() const { return collectives_ > 0; }

 private:
  enum class Algorithm {
    all_reduce,
    /// Two ranks hold the two halves of the tree, so each sends its sum to the other. That takes one round
    /// where Gloo's all-reduce takes two.
    swap,
    /// Every tree node goes to the owners of its elements, which finish the tree. Unless the optimizer is
    /// sharded, each rank owns one slice of a bucket, and an all-gather follows.
    tree,
  };

  Algorithm choose_algorithm() const {
    const bool needs_order = exact_ || is_sharded_;
    if (group_.size() == 2 && (needs_order || group_.device().is_cpu())) return Algorithm::swap;
    return group_.size() > 2 && needs_order ? Algorithm::tree : Algorithm::all_reduce;
  }

  void give_owners() {
    for (auto& [arena, range, needed, owned] : buckets_) {
      for (int rank = 0; rank < group_.size(); ++rank) {
        const auto slice = share_of(range.size(), rank, group_.size());
        const Range own{range.begin + slice.begin, range.begin + slice.end};
        owned.push_back({{arena, algorithm_ == Algorithm::swap ? range : own}});
      }
    }
  }

  bool wins_vote() const {
    const ActivityScope activity(group_, vote_activity);
    return has_approved_ && state_of(group_).overlap_vote->is_unanimous();
  }

  void join_stream() const {
    if (stream_) order_streams(*stream_, current_stream(group_.device()));
  }

  /// A bucket has a stage for each hop, one to put its sum in place, and one to wait for its all-gather.
  std::size_t stages() const { return algorithm_ == Algorithm::all_reduce ? 1 : route_.size() + 2; }

  /// Runs a pipeline up to the end of `ticks`. In tick t, bucket t takes its first stage, bucket t - 1 its
  /// second, and so on, so each hop needs two buffers. Returns early at a bucket that is not ready and,
  /// unless `may_wait`, where it would have to wait.
  void advance(std::size_t ticks, std::size_t ready, bool may_wait) {
    if (stream_) order_streams(current_stream(group_.device()), *stream_);
    const c10::OptionalStreamGuard on_stream(stream_);
    for (; turn_ < ticks * stages(); ++turn_) {
      const auto tick = turn_ / stages(), stage = turn_ % stages();
      if (tick < stage || tick - stage >= buckets_.size()) continue;
      const auto index = tick - stage;
      auto& pending = pending_[index];
      if (stage == 0 ? buckets_[index].parameters_needed > ready : !may_wait && !pending.done()) return;
      pending.wait();
      const auto begun = step_channel(group_).begun();
      pending = take_stage(index, stage);
      collectives_ += step_channel(group_).begun() - begun;
    }
  }

  Pending take_stage(std::size_t index, std::size_t stage) {
    if (algorithm_ == Algorithm::all_reduce) return step_channel(group_).all_reduce(values(buckets_[index]));
    if (stage > route_.size()) return {};
    if (algorithm_ == Algorithm::swap) return stage == 0 ? swap(index) : add_swapped(index);
    if (stage > 0) scratch_[stage - 1][index % 2].add(route_[stage - 1].sum);
    return stage < route_.size() ? send(index, stage) : deliver(index);
  }

  at::Tensor values(const Bucket& bucket) const {
    return stack_.arenas()[bucket.arena].slice(0, bucket.range.begin, bucket.range.end);
  }

  std::vector<at::Tensor> views_for(const Bucket& bucket, int owner) const {
    return views_of(stack_.arenas(), bucket.owned[owner]);
  }

  /// A rank with no micro-batch sends the -0.0 that its stack is filled with.
  Pending swap(std::size_t index) {
    const auto& bucket = buckets_[index];
    const int other = 1 - group_.rank();
    const auto sent = joined(views_for(bucket, other), stack_.arenas()[bucket.arena]);
    std::vector<std::int64_t> to_each(2), from_each(2);
    to_each[other] = sent.numel();
    from_each[other] = total_size(bucket.owned[group_.rank()]);
    const auto& received = scratch_[0][index % 2].make_row(sent, from_each[other]);
    return step_channel(group_).all_to_all(received, sent, std::move(from_each), std::move(to_each));
  }

  Pending add_swapped(std::size_t index) {
    const auto own = views_for(buckets_[index], group_.rank());
    if (!own.empty()) at::_foreach_add_(own, split_like(scratch_[0][index % 2].row(), own));
    return {};
  }

  /// Each rank gets its owners' elements of the first node, then those of the second, and so on.
  Pending send(std::size_t index, std::size_t hop) {
    const auto& bucket = buckets_[index];
    const auto nodes = hop == 0 ? nodes_on_stack(bucket) : nodes_in_row(index, hop - 1);
    const auto places = hop == 0 ? OwnedSegments() : places_in_row(bucket, route_[hop - 1]);
    std::vector<Segment> segments;
    std::vector<std::int64_t> to_each(group_.size());
    for (int rank = 0; rank < group_.size(); ++rank) {
      for (std::size_t node = 0; node < nodes.size(); ++node) {
        for (const int owner : route_[hop].owners_for[rank]) {
          for (const auto& segment : (hop == 0 ? bucket.owned : places)[owner]) {
            append_segment(segments, {node, segment.range});
            to_each[rank] += segment.range.size();
          }
        }
      }
    }
    const auto node_size = total_size(bucket.owned, route_[hop].owners_for[group_.rank()]);
    auto from_each = route_[hop].nodes_from;
    for (auto& count : from_each) count *= node_size;
    const auto sent = joined(views_of(nodes, segments), stack_.arenas()[bucket.arena]);
    const auto& received = scratch_[hop][index % 2].make_row(sent, route_[hop].sum.row_size * node_size);
    return step_channel(group_).all_to_all(received, sent, std::move(from_each), std::move(to_each));
  }

  std::vector<at::Tensor> nodes_on_stack(const Bucket& bucket) const {
    std::vector<at::Tensor> nodes(own_nodes_);
    for (int level = 0; level < own_nodes_; ++level) nodes[level] = stack_.arenas(level)[bucket.arena];
    return nodes;
  }

  /// The nodes that the additions after a hop have left.
  std::vector<at::Tensor> nodes_in_row(std::size_t index, std::size_t hop) const {
    const auto& row = scratch_[hop][index % 2].row();
    const auto& sum = route_[hop].sum;
    std::vector<at::Tensor> nodes;
    for (const auto& result : sum.results) {
      const auto size = row.numel() / sum.row_size;
      nodes.push_back(row.narrow(0, result.position * size, size));
    }
    return nodes;
  }

  /// Where each owner's elements lie in a node that came by `hop`.
  OwnedSegments places_in_row(const Bucket& bucket, const Hop& hop) const {
    OwnedSegments places(group_.size());
    std::int64_t end = 0;
    for (const int owner : hop.owners_for[group_.rank()]) {
      const auto begin = std::exchange(end, end + total_size(bucket.owned[owner]));
      places[owner] = {{0, {begin, end}}};
    }
    return places;
  }

  Pending deliver(std::size_t index) {
    const auto sum = nodes_in_row(index, route_.size() - 1).front();
    if (!is_sharded_) return step_channel(group_).all_gather(values(buckets_[index]), sum);
    const auto own = views_for(buckets_[index], group_.rank());
    if (!own.empty()) at::_foreach_copy_(own, split_like(sum, own));
    return {};
  }

  Group group_;
  const GradientStack& stack_;
  bool exact_;
  bool is_sharded_;
  Algorithm algorithm_;
  std::vector<Bucket> buckets_;
  std::vector<at::Tensor> counted_elsewhere_;  ///< For each arena, which chunks' norms other ranks give.
  std::optional<c10::Stream> stream_;          ///< Set on NCCL, so that backward waits for no addition.

  std::int64_t leaves_ = 0;
  std::int64_t own_nodes_ = 0;
  std::vector<Hop> route_;
  std::vector<std::array<TreeAdder, 2>> scratch_;  ///< By hop.

  std::vector<Pending> pending_;  ///< By bucket.
  std::size_t turn_ = 0;          ///< The stages that the pipeline has gone through.
  std::int64_t collectives_ = 0;  ///< Begun since the last `finish`.
  bool has_approved_ = false;
  bool has_finished_once_ = false;
};

}  // namespace lockstep::detail
