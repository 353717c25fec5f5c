#pragma once

#include <lockstep/comm/channel.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/train/gradient_stack.hpp>
#include <lockstep/train/sum_tree.hpp>

#include <ATen/ops/stack.h>

#include <algorithm>
#include <array>
#include <vector>

namespace lockstep::detail {

/// Adds up the ranks' gradient stacks into the bottom level of each, bucket by bucket.
///
/// The plain route is an all-reduce. The exact route sends each rank one slice of every tree node; the
/// rank finishes the tree for its slice, and an all-gather spreads the results. No collective does
/// arithmetic there, so the backend's algorithm cannot matter. Every rank issues the same collectives in
/// the same order, however early or late its buckets become ready.
class GradientExchange {
 public:
  GradientExchange(const Group& group, const GradientStack& stack, std::int64_t bucket_bytes, bool exact)
      : group_(group), stack_(stack), exact_(exact) {
    if (group.size() == 1) return;
    for (std::size_t arena = 0; arena < stack.arenas().size(); ++arena) cut_into_buckets(arena, bucket_bytes);
    std::ranges::stable_sort(buckets_, {}, &Bucket::parameters_needed);
  }

  void begin(std::int64_t micro_batches) {
    started_ = 0;
    if (!exact_ || micro_batches == micro_batches_) return;
    micro_batches_ = micro_batches;
    const SumTree tree(micro_batches);
    node_counts_.clear();
    merges_.clear();
    for (int rank = 0; rank < group_.size(); ++rank) {
      const auto nodes = tree.nodes_in(share_of(micro_batches, rank, group_.size()));
      node_counts_.push_back(std::ssize(nodes));
      for (const auto& node : nodes) merges_.push_back(tree.merges_after(node));
    }
  }

  /// Starts the buckets that hold nothing but the first `ready` parameters.
  void start_buckets(std::size_t ready) {
    for (; started_ < buckets_.size() && buckets_[started_].parameters_needed <= ready; ++started_) {
      auto& bucket = buckets_[started_];
      if (!exact_) {
        bucket.pending = step_channel(group_).all_reduce(values(bucket));
        continue;
      }
      // The scratch that this bucket takes over must be free, so two buckets at most are in flight.
      if (started_ >= 2) buckets_[started_ - 2].pending.wait();
      scatter(started_);
      if (started_ >= 1) add_and_gather(started_ - 1);
    }
  }

  /// Once all buckets are started.
  void finish() {
    if (exact_ && !buckets_.empty()) add_and_gather(buckets_.size() - 1);
    for (auto& bucket : buckets_) bucket.pending.wait();
  }

 private:
  struct Bucket {
    std::size_t arena;
    Range range;
    std::size_t parameters_needed;
    Pending pending{};
  };
  struct Scratch {
    at::Tensor sent;
    at::Tensor received;
  };

  /// Buckets ignore the edges of parameters, so that a huge one does not make a huge bucket.
  void cut_into_buckets(std::size_t arena, std::int64_t bucket_bytes) {
    const auto& flat = stack_.arenas()[arena];
    const auto& slots = stack_.slots();
    const auto length = divide_up(bucket_bytes, flat.element_size() * group_.size()) * group_.size();
    std::size_t next = 0;
    std::size_t needed = 0;
    for (std::int64_t begin = 0; begin < flat.numel(); begin += length) {
      const auto end = std::min(begin + length, flat.numel());
      for (; next < slots.size() && (slots[next].arena != arena || slots[next].range.begin < end); ++next) {
        if (slots[next].arena == arena) needed = next + 1;
      }
      buckets_.push_back({arena, {begin, end}, needed});
    }
  }

  at::Tensor values(const Bucket& bucket, int level = 0) const {
    return stack_.arenas(level)[bucket.arena].slice(0, bucket.range.begin, bucket.range.end);
  }

  void scatter(std::size_t index) {
    auto& bucket = buckets_[index];
    auto& [sent, received] = scratch_[index % 2];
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
    if (!received.defined() || received.dtype() != sent.dtype()) received = sent.new_empty({0});
    received.resize_({std::ssize(merges_) * slice});

    auto from_each = node_counts_;
    for (auto& count : from_each) count *= slice;
    bucket.pending = step_channel(group_).all_to_all(received, sent, std::move(from_each),
                                                     std::vector(group_.size(), own_nodes * slice));
  }

  void add_and_gather(std::size_t index) {
    auto& bucket = buckets_[index];
    bucket.pending.wait();
    const auto nodes = scratch_[index % 2].received.view({std::ssize(merges_), -1});
    std::vector<at::Tensor> sums;
    for (std::int64_t node = 0; node < std::ssize(merges_); ++node) {
      sums.push_back(nodes[node]);
      for (int merge = 0; merge < merges_[node]; ++merge) {
        sums[sums.size() - 2].add_(sums.back());
        sums.pop_back();
      }
    }
    bucket.pending = step_channel(group_).all_gather(values(bucket), sums.front());
  }

  Group group_;
  const GradientStack& stack_;
  bool exact_;
  std::vector<Bucket> buckets_;
  std::size_t started_ = 0;
  std::int64_t micro_batches_ = 0;
  std::vector<std::int64_t> node_counts_;  ///< By rank.
  std::vector<int> merges_;                ///< After each node of each rank.
  std::array<Scratch, 2> scratch_;
};

}  // namespace lockstep::detail
