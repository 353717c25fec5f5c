#pragma once

#include <lockstep/plan/detail/partial_sum.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_add.h>

#include <algorithm>
#include <cstdint>
#include <map>
#include <vector>

namespace lockstep::detail {

/// A buffer for a row of a SumTree's nodes, which it adds up in place with one operator for each level.
class TreeAdder {
 public:
  /// Room for `size` elements. The memory is that of earlier rows, where they fit.
  const at::Tensor& make_row(const at::Tensor& like, std::int64_t size) {
    if (!buffer_.defined() || buffer_.dtype() != like.dtype() || buffer_.numel() < size) {
      operands_.clear();
      row_ = buffer_ = at::Tensor();
      buffer_ = like.new_empty({size});
    }
    return row_ = buffer_.narrow(0, 0, size);
  }

  const at::Tensor& row() const { return row_; }

  /// `sum` is the same in every call.
  void add(const PartialSum& sum) {
    if (row_.numel() == 0) return;
    const auto [entry, is_new] = operands_.try_emplace(row_.numel());
    if (is_new) {
      for (const auto& level : sum.levels)
        entry->second.push_back(operands_of(level, row_.view({sum.row_size, -1})));
    }
    for (const auto& [left, right] : entry->second) {
      if (left.size() == 1) {
        left[0].add_(right[0]);
      } else {
        at::_foreach_add_(left, right);
      }
    }
  }

 private:
  using Addition = PartialSum::Addition;

  struct Operands {
    std::vector<at::Tensor> left;
    std::vector<at::Tensor> right;
  };

  /// Evenly spaced pairs become one pair of strided views.
  static Operands operands_of(const std::vector<Addition>& level, const at::Tensor& nodes) {
    const auto spacing = level.size() > 1 ? level[1].left - level[0].left : 1;
    const auto breaks_spacing = [&](const Addition& pair, const Addition& next) {
      return next.left - pair.left != spacing || next.right - pair.right != spacing;
    };
    if (spacing > 0 && std::ranges::adjacent_find(level, breaks_spacing) == level.end()) {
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

  at::Tensor buffer_;
  at::Tensor row_;
  std::map<std::int64_t, std::vector<Operands>> operands_;  ///< Views of the buffer, by the size of a row.
};

}  // namespace lockstep::detail
