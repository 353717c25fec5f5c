#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/plan/detail/micro_batches.hpp>
#include <lockstep/plan/detail/step_rule.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>
#include <vector>

namespace lockstep::detail {

/// The fixed order in which a step's micro-batches are added up. Node (d, i) covers the leaves
/// [i * leaves >> d, (i + 1) * leaves >> d) and is its left half plus its right half.
///
/// The tree is summed with a stack: push the next node, then add the top two `merges_after` times.
class SumTree {
 public:
  /// Keeps the products above within 64 bits.
  static constexpr std::int64_t most_leaves = std::int64_t{1} << 30;

  explicit SumTree(std::int64_t leaves) : leaves_(leaves) {}

  /// The largest whole nodes that make up `share`, from left to right.
  std::vector<Range> nodes_in(Range share) const {
    std::vector<Range> nodes;
    for (auto leaf = share.begin; leaf < share.end; leaf = nodes.back().end) {
      Node node = root();
      while (node.leaves.begin != leaf || node.leaves.end > share.end) node = child_with(node, leaf);
      nodes.push_back(node.leaves);
    }
    return nodes;
  }

  /// How many larger nodes `finished` completes, for one who holds the leaves from `first_leaf` on.
  int merges_after(Range finished, std::int64_t first_leaf = 0) const {
    int merges = 0;
    for (Node node = root(); node.leaves != finished; node = child_with(node, finished.begin)) {
      if (node.leaves.end == finished.end && node.leaves.begin >= first_leaf) ++merges;
    }
    return merges;
  }

  /// True if two nodes are the halves of a larger one.
  bool are_siblings(Range left, Range right) const {
    return left.end == right.begin && merges_after(right, left.begin) > 0;
  }

 private:
  struct Node {
    int depth;
    std::int64_t index;
    Range leaves;
  };

  Node root() const { return {0, 0, {0, leaves_}}; }

  Node child_with(const Node& parent, std::int64_t leaf) const {
    const int depth = parent.depth + 1;
    const auto right = 2 * parent.index + 1;
    const auto middle = right * leaves_ >> depth;
    return leaf < middle ? Node{depth, right - 1, {parent.leaves.begin, middle}}
                         : Node{depth, right, {middle, parent.leaves.end}};
  }

  std::int64_t leaves_;
};

/// A step's micro-batches, cut into at most `max_ranks` chains of consecutive ones. A chain is added in
/// sequence on one rank, and is one leaf of the SumTree. With no limit, each micro-batch is a chain.
class StepChains {
 public:
  constexpr StepChains(std::int64_t micro_batches, std::optional<int> max_ranks)
      : micro_batches_(micro_batches),
        count_(max_ranks ? std::min<std::int64_t>(micro_batches, *max_ranks) : micro_batches) {}

  constexpr std::int64_t count() const { return count_; }

  /// A rank's micro-batches.
  constexpr Range share(int rank, int ranks) const {
    if (count_ == micro_batches_) return share_of(micro_batches_, rank, ranks);
    const auto chains = share_of(count_, rank, ranks);
    return {chain(chains.begin).begin, chain(chains.end).begin};
  }

  constexpr int rank_of(std::int64_t micro_batch, int ranks) const {
    return static_cast<int>(part_with(chain_with(micro_batch), count_, ranks));
  }

  /// The merges on the stack after a micro-batch, for a rank whose share begins at `first`.
  int merges_after(std::int64_t micro_batch, std::int64_t first) const {
    const auto index = chain_with(micro_batch);
    const int within = micro_batch == chain(index).begin ? 0 : 1;
    if (micro_batch + 1 < chain(index).end) return within;
    return within + SumTree(count_).merges_after({index, index + 1}, chain_with(first));
  }

 private:
  /// The inverse of `share_of`.
  static constexpr std::int64_t part_with(std::int64_t item, std::int64_t items, std::int64_t parts) {
    return ((item + 1) * parts - 1) / items;
  }

  constexpr Range chain(std::int64_t index) const { return share_of(micro_batches_, index, count_); }
  constexpr std::int64_t chain_with(std::int64_t micro_batch) const {
    return part_with(micro_batch, micro_batches_, count_);
  }

  std::int64_t micro_batches_;
  std::int64_t count_;
};

/// Positions are shared out in rounds, of which each replica takes one consecutive share.
struct Round {
  std::int64_t size = 1;
  Range share{0, 1};

  /// The part of the share that is taken when `left` positions remain.
  Range taken_share(std::int64_t left, Tail tail) const {
    const auto taken = step_size(tail, size, left);
    return {std::min(share.begin, taken), std::min(share.end, taken)};
  }

  /// A round is a batch even for a replica whose share is empty, so all replicas have as many.
  bool has_batch(std::int64_t left, Tail tail) const { return step_size(tail, size, left) > 0; }

  /// How many of the taken positions lie past the epoch's end.
  std::int64_t padding(std::int64_t left, Tail tail) const {
    const auto part = taken_share(left, tail);
    return std::clamp<std::int64_t>(part.end - left, 0, part.size());
  }

  std::int64_t items_in(std::int64_t left, Tail tail) const {
    return left / size * share.size() + taken_share(left % size, tail).size();
  }

  std::int64_t batches_in(std::int64_t left, Tail tail) const {
    return left / size + (has_batch(left % size, tail) ? 1 : 0);
  }
};

/// A step cut into micro-batches, and one replica's part of it.
struct ReplicaShare {
  std::int64_t micro_batches = 0;  ///< Over all replicas.
  Range own_micro_batches{};
  Range own_samples{};
};

inline ReplicaShare replica_share(const MicroBatches& cut, const Layout& layout,
                                  std::optional<int> max_ranks) {
  const auto own = StepChains(cut.count(), max_ranks).share(layout.replica(), layout.replicas());
  return {cut.count(), own, cut.samples_of(own)};
}

/// `batch_size` is for one device, or for all replicas together if `split`.
inline Round make_round(std::string_view who, const Layout& layout, std::int64_t batch_size, int devices,
                        bool split) {
  constexpr auto largest = std::int64_t{1} << 40;
  validate(layout, who);
  require(devices >= 1, "{}: devices is {}; give 1 or more", who, devices);
  const auto copies = split ? 1 : std::int64_t{layout.replicas()} * devices;
  require(batch_size >= 1 && batch_size <= largest / copies, "{}: batch_size is {}; give 1 to {}", who,
          batch_size, largest / copies);
  return {batch_size * copies, share_of(batch_size * copies, layout.replica(), layout.replicas())};
}

}  // namespace lockstep::detail
