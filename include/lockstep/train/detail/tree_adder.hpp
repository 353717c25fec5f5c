#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Finishes a SumTree over nodes that lie in a row, with one operator for each level. The result replaces the
/// first node.
class TreeAdder {
 public:
  TreeAdder() = default;

  /// `merges` follow each node, as SumTree gives them.
  explicit TreeAdder(const std::vector<int>& merges) : nodes_(std::ssize(merges)) {
    struct Sum {
      std::int64_t node;
      std::size_t height;
    };
    std::vector<Sum> stack;
    for (std::int64_t node = 0; node < nodes_; ++node) {
      stack.push_back({node, 0});
      for (int merge = 0; merge < merges[static_cast<std::size_t>(node)]; ++merge) {
        const auto right = stack.back();
        stack.pop_back();
        auto& left = stack.back();
        const auto level = std::max(left.height, right.height);
        if (level == levels_.size()) levels_.emplace_back();
        levels_[level].push_back({left.node, right.node});
        left.height = level + 1;
      }
    }
  }

  std::int64_t nodes() const { return nodes_; }

  /// Returns the sum. Views of `row` are kept for as long as it has the same storage.
  at::Tensor add(const at::Tensor& row) {
    const auto nodes = row.view({nodes_, -1});
    auto& [viewed, operands] = views_[nodes.size(1)];
    if (!viewed.defined() || !viewed.is_alias_of(row)) {
      viewed = row;
      operands.clear();
      for (const auto& level : levels_) operands.push_back(operands_of(level, nodes));
    }
    for (const auto& [left, right] : operands) {
      if (left.size() == 1) {
        left[0].add_(right[0]);
      } else {
        at::_foreach_add_(left, right);
      }
    }
    return nodes[0];
  }

 private:
  struct Pair {
    std::int64_t left;
    std::int64_t right;
  };
  struct Operands {
    std::vector<at::Tensor> left;
    std::vector<at::Tensor> right;
  };

  /// Evenly spaced pairs become one pair of strided views.
  static Operands operands_of(const std::vector<Pair>& level, const at::Tensor& nodes) {
    const auto spacing = level.size() > 1 ? level[1].left - level[0].left : 1;
    const auto breaks_spacing = [&](const Pair& pair, const Pair& next) {
      return next.left - pair.left != spacing || next.right - pair.right != spacing;
    };
    if (std::ranges::adjacent_find(level, breaks_spacing) == level.end()) {
      return {{nodes.slice(0, level.front().left, level.back().left + 1, spacing)},
              {nodes.slice(0, level.front().right, level.back().right + 1, spacing)}};
    }
    Operands operands;
    for (const auto& [left, right] : level) {
      operands.left.push_back(nodes[left]);
      operands.right.push_back(nodes[right]);
    }
    return operands;
  }

  std::int64_t nodes_ = 0;
  std::vector<std::vector<Pair>> levels_;
  std::map<std::int64_t, std::pair<at::Tensor, std::vector<Operands>>> views_;  ///< By the length of a node.
};

}  // namespace lockstep::detail
