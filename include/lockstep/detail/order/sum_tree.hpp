#pragma once

#include <lockstep/detail/base/range.hpp>

#include <cstdint>
#include <vector>

namespace lockstep::detail {

/// The fixed order in which a step's micro-batches are added up. Node (d, i) covers the leaves
/// [i * leaves >> d, (i + 1) * leaves >> d) and is its left half plus its right half.
///
/// It is summed with a stack: push the next node, then add the top two `merges_after` times.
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

}  // namespace lockstep::detail
