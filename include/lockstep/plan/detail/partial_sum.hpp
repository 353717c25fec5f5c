#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/detail/shares.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <vector>

namespace lockstep::detail {

/// The additions that take a row of a SumTree's nodes as far up the tree as they can go.
struct PartialSum {
  /// Positions in the row. The sum replaces the left node.
  struct Addition {
    std::int64_t left;
    std::int64_t right;
  };
  struct Result {
    Range node;
    std::int64_t position;
  };

  std::int64_t row_size = 0;
  std::vector<std::vector<Addition>> levels;  ///< The additions of one level do not depend on each other.
  std::vector<Result> results;                ///< From left to right in the tree.

  PartialSum() = default;

  /// The nodes do not overlap, and may come in any order.
  PartialSum(const SumTree& tree, const std::vector<Range>& row) : row_size(std::ssize(row)) {
    std::vector<std::int64_t> positions(row.size());
    std::iota(positions.begin(), positions.end(), 0);
    std::ranges::sort(positions, {}, [&](std::int64_t position) { return row[position].begin; });
    std::vector<std::size_t> heights(row.size());
    for (const auto position : positions) {
      Result right{row[position], position};
      while (!results.empty() && tree.are_siblings(results.back().node, right.node)) {
        const auto left = results.back();
        results.pop_back();
        const auto level = std::max(heights[left.position], heights[right.position]);
        if (level == levels.size()) levels.emplace_back();
        levels[level].push_back({left.position, right.position});
        heights[left.position] = level + 1;
        right = {{left.node.begin, right.node.end}, left.position};
      }
      results.push_back(right);
    }
  }
};

}  // namespace lockstep::detail
