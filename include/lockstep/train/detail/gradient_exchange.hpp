#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/train/detail/gradient_stack.hpp>
#include <lockstep/train/detail/sharding.hpp>
#include <lockstep/train/detail/tree_adder.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <algorithm>
#include <array>
#include <cstddef>
#include <cstdint>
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
        algorithm_(owners.empty() ? choose_algorithm(group, full_determinism) : Algorithm::to_owners) {
    if (group.size() == 1) return;
    for (std::size_t arena = 0; arena < stack.arenas().size(); ++arena)
      owners.empty() ? cut_into_buckets(arena, bucket_bytes) : cut_by_owners(arena, bucket_bytes, owners);
    std::ranges::stable_sort(buckets_, {}, &Bucket::parameters_needed);
  }

  GradientExchange(const GradientExchange&) = delete;
  GradientExchange& operator=(const GradientExchange&) = delete;

  ~GradientExchange() {
    state_of(group_).abandoned_collectives += static_cast<std::int64_t>(started_ + added_);
  }

  void begin(std::int64_t leaves) {
    // NCCL connects within a first call, which would make a backward wait for the other ranks. And a kernel
    // that an idle rank answers only in its update can block whatever this rank does until then.
    starts_early_ = !is_nccl() || (has_finished_once_ && leaves >= group_.size());
    if (!exact_) leaves = group_.size();
    if (algorithm_ == Algorithm::all_reduce || algorithm_ == Algorithm::swap || leaves == leaves_) return;
    leaves_ = leaves;
    const SumTree tree(leaves);
    node_counts_.clear();
    std::vector<int> merges;
    for (int rank = 0; rank < group_.size(); ++rank) {
      const auto nodes = tree.nodes_in(share_of(leaves, rank, group_.size()));
      node_counts_.push_back(std::ssize(nodes));
      for (const auto& node : nodes) merges.push_back(tree.merges_after(node));
    }
    for (auto& scratch : scratch_) scratch.adder = TreeAdder(merges);
  }

  /// During backward: goes on with the buckets that hold nothing but the first `ready` parameters, as far
  /// as it can without waiting. Another rank may send nothing until its update, and the user may put a
  /// collective of their own before that.
  void start_ready_buckets(std::size_t ready) {
    if (starts_early_) advance(ready, false);
  }

  bool is_nccl() const { return group_.size() > 1 && step_channel(group_).is_nccl(); }

  void start_all_buckets() { advance(stack_.parameters().size(), true); }

  /// Waits for the buckets, which must all have started. Returns the squared norm of the whole sum, on the
  /// device.
  at::Tensor finish() {
    if (algorithm_ != Algorithm::all_reduce && !buckets_.empty()) add_received(buckets_.size() - 1);
    for (auto& bucket : buckets_) bucket.pending.wait();
    started_ = added_ = 0;
    has_finished_once_ = true;
    if (algorithm_ != Algorithm::to_owners) return stack_.squared_norm();
    // One rank gives each chunk's norm and the others give 0, so this sum does not round.
    return stack_.squared_norm([&](std::size_t arena, const at::Tensor& norms) {
      step_channel(group_).all_reduce(norms.masked_fill_(counted_elsewhere_[arena], 0)).wait();
    });
  }

  bool is_under_way() const { return started_ > 0; }

 private:
  enum class Algorithm {
    all_reduce,
    /// Two ranks hold the two halves of the tree, so each sends its sum to the other. That takes one round
    /// where Gloo's all-reduce takes two.
    swap,
    /// Each rank gets one slice of every tree node and finishes the tree for it; an all-gather follows.
    slices,
    /// Each rank gets every tree node of its own parameters, and finishes the tree for them.
    to_owners,
  };

  struct Bucket {
    std::size_t arena;
    Range range;
    std::size_t parameters_needed;
    OwnedSegments owned{};  ///< In place of the range, for `to_owners`.
    Pending pending{};
  };
  struct Scratch {
    at::Tensor sent;
    at::Tensor received;
    TreeAdder adder;
  };

  /// How many of the stack's parameters must be ready for an arena to be complete up to an offset. The count
  /// never falls from call to call.
  struct ParametersBefore {
    const GradientStack& stack;
    std::size_t arena;
    std::size_t next = 0;
    std::size_t count = 0;

    std::size_t operator()(std::int64_t end) {
      const auto& slots = stack.slots();
      for (; next < slots.size() && (slots[next].arena != arena || slots[next].range.begin < end); ++next) {
        if (slots[next].arena == arena) count = next + 1;
      }
      return count;
    }
  };

  static Algorithm choose_algorithm(const Group& group, bool full_determinism) {
    if (group.size() == 2 && (full_determinism || group.device().is_cpu())) return Algorithm::swap;
    return full_determinism ? Algorithm::slices : Algorithm::all_reduce;
  }

  /// Starts the buckets that are ready, in order. All but `all_reduce` must add what they receive, and do so
  /// one bucket behind: send 0, send 1, add 0, send 2, add 1, and so on. Two scratch buffers alternate, so
  /// bucket i cannot start until bucket i - 2 is complete. Unless `may_wait`, this returns where it would
  /// have to wait.
  void advance(std::size_t ready, bool may_wait) {
    const auto blocks = [&](std::size_t index) { return !may_wait && !buckets_[index].pending.done(); };
    const auto can_start = [&] {
      return started_ < buckets_.size() && buckets_[started_].parameters_needed <= ready;
    };
    if (algorithm_ == Algorithm::all_reduce) {
      for (; can_start(); ++started_) {
        buckets_[started_].pending = step_channel(group_).all_reduce(values(buckets_[started_]));
      }
      return;
    }
    while (true) {
      if (added_ + 1 < started_) {
        if (blocks(added_)) return;
        add_received(added_++);
      }
      if (!can_start() || (started_ >= 2 && blocks(started_ - 2))) return;
      if (started_ >= 2) buckets_[started_ - 2].pending.wait();
      if (algorithm_ == Algorithm::swap) swap(started_);
      if (algorithm_ == Algorithm::slices) scatter(started_);
      if (algorithm_ == Algorithm::to_owners) send_to_owners(started_);
      ++started_;
    }
  }

  /// Buckets ignore the edges of parameters, so that a huge one does not make a huge bucket.
  void cut_into_buckets(std::size_t arena, std::int64_t bucket_bytes) {
    const auto& flat = stack_.arenas()[arena];
    const auto length = divide_up(bucket_bytes, flat.element_size() * group_.size()) * group_.size();
    ParametersBefore needed{stack_, arena};
    for (std::int64_t begin = 0; begin < flat.numel(); begin += length) {
      const auto end = std::min(begin + length, flat.numel());
      buckets_.push_back({arena, {begin, end}, needed(end)});
    }
  }

  void cut_by_owners(std::size_t arena, std::int64_t bucket_bytes, const std::vector<int>& owners) {
    const auto& flat = stack_.arenas()[arena];
    const OwnedChunks chunks(stack_, arena, owners, group_.size());
    counted_elsewhere_.push_back(at::tensor(chunks.counted_by, at::kInt).ne(group_.rank()).to(flat.device()));
    auto rounds = cut_into_rounds(chunks.alone, divide_up(bucket_bytes, flat.element_size() * group_.size()));
    // Shared chunks go in one bucket, or a rank's sum would replace what it has yet to send to another.
    if (!std::ranges::all_of(chunks.shared, &std::vector<Segment>::empty)) rounds.push_back(chunks.shared);
    ParametersBefore needed{stack_, arena};
    for (auto& round : rounds) {
      std::int64_t end = 0;
      for (const auto& segments : round)
        end = std::max(end, segments.empty() ? 0 : segments.back().range.end);
      buckets_.push_back({arena, {}, needed(end), std::move(round)});
    }
  }

  at::Tensor values(const Bucket& bucket, int level = 0) const {
    return stack_.arenas(level)[bucket.arena].slice(0, bucket.range.begin, bucket.range.end);
  }

  const at::Tensor& receive_buffer(std::size_t index, std::int64_t size) {
    auto& [sent, received, adder] = scratch_[index % 2];
    if (!received.defined() || received.dtype() != sent.dtype()) received = sent.new_empty({0});
    return received.resize_({size});
  }

  void swap(std::size_t index) {
    auto& bucket = buckets_[index];
    const auto& sent = scratch_[index % 2].sent = values(bucket);
    std::vector splits(2, sent.numel());
    splits[group_.rank()] = 0;
    bucket.pending =
        step_channel(group_).all_to_all(receive_buffer(index, sent.numel()), sent, splits, splits);
  }

  void scatter(std::size_t index) {
    auto& bucket = buckets_[index];
    auto& sent = scratch_[index % 2].sent;
    const auto slice = bucket.range.size() / group_.size();
    const auto own_nodes = node_counts_[group_.rank()];

    if (own_nodes <= 1) {
      sent = values(bucket).slice(0, 0, own_nodes * bucket.range.size());
    } else {
      std::vector<at::Tensor> nodes;
      nodes.reserve(own_nodes);
      for (int level = 0; level < own_nodes; ++level)
        nodes.push_back(values(bucket, level).view({-1, slice}));
      sent = at::stack(nodes, 1).view(-1);
    }
    const auto& received = receive_buffer(index, scratch_[index % 2].adder.nodes() * slice);

    auto from_each = node_counts_;
    for (auto& count : from_each) count *= slice;
    bucket.pending = step_channel(group_).all_to_all(received, sent, std::move(from_each),
                                                     std::vector(group_.size(), own_nodes * slice));
  }

  /// In a group of two, each rank has one node or none, and adds the other's to its own.
  void send_to_owners(std::size_t index) {
    auto& bucket = buckets_[index];
    const bool is_pair = group_.size() == 2;
    std::vector<at::Tensor> views;
    std::vector<std::int64_t> to_each(node_counts_.size()), from_each(node_counts_.size());
    std::int64_t incoming = 0;
    for (int rank = 0; rank < group_.size(); ++rank) {
      if (is_pair && rank == group_.rank()) continue;
      const auto own_nodes = is_pair ? 1 : node_counts_[group_.rank()];
      for (int level = 0; level < own_nodes; ++level)
        append_views(views, stack_.arenas(level), bucket.owned[rank]);
      to_each[rank] = own_nodes * total_size(bucket.owned[rank]);
      incoming += from_each[rank] =
          (is_pair ? 1 : node_counts_[rank]) * total_size(bucket.owned[group_.rank()]);
    }
    auto& sent = scratch_[index % 2].sent;
    sent.reset();
    sent = joined(views, stack_.arenas()[bucket.arena]);
    bucket.pending = step_channel(group_).all_to_all(receive_buffer(index, incoming), sent,
                                                     std::move(from_each), std::move(to_each));
  }

  void add_received(std::size_t index) {
    auto& bucket = buckets_[index];
    bucket.pending.wait();
    auto& [sent, received, adder] = scratch_[index % 2];
    if (algorithm_ == Algorithm::to_owners) {
      const auto own = views_of(stack_.arenas(), bucket.owned[group_.rank()]);
      if (own.empty()) return;
      if (group_.size() == 2) return at::_foreach_add_(own, split_like(received, own));
      return at::_foreach_copy_(own, split_like(adder.add(received), own));
    }
    if (algorithm_ == Algorithm::swap) {
      sent.add_(received);
      return;
    }
    bucket.pending = step_channel(group_).all_gather(values(bucket), adder.add(received));
  }

  Group group_;
  const GradientStack& stack_;
  bool exact_;
  Algorithm algorithm_;
  std::vector<Bucket> buckets_;
  std::size_t started_ = 0;
  std::size_t added_ = 0;
  bool starts_early_ = false;
  bool has_finished_once_ = false;
  std::int64_t leaves_ = 0;
  std::vector<at::Tensor> counted_elsewhere_;  ///< For each arena, which chunks' norms other ranks give.
  std::vector<std::int64_t> node_counts_;      ///< By rank.

  std::array<Scratch, 2> scratch_;
};

}  // namespace lockstep::detail
