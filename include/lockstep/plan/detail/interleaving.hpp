#pragma once

#include <lockstep/core/detail/require.hpp>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <set>
#include <span>
#include <utility>
#include <vector>

namespace lockstep::detail {

__extension__ using WideCount = unsigned __int128;

/// Integers in proportion to `weights`, with a sum of about 2^62. A weight above 0 stays above 0. Stored runs
/// depend on every detail.
inline std::vector<std::uint64_t> whole_weights(const char* who, std::span<const double> weights) {
  double sum = 0;
  for (std::size_t index = 0; index < weights.size(); sum += weights[index++]) {
    require(weights[index] >= 0 && std::isfinite(weights[index]),
            "{}: weight {} is {}; give a finite number, 0 or more", who, index, weights[index]);
  }
  require(sum > 0 && std::isfinite(sum), "{}: the weights add up to {}; give a finite sum above 0", who, sum);
  std::vector<std::uint64_t> whole(weights.size());
  std::ranges::transform(weights, whole.begin(), [&](double weight) {
    return static_cast<std::uint64_t>(std::ceil(std::ldexp(weight / sum, 62)));
  });
  return whole;
}

/// Turns of several sources, in proportion to their weights. Each node of a Huffman tree shares its turns
/// between its two children, rounding to the nearest. An inner node has at most 2/3 of its parent's weight,
/// so the roundings on the way to a source add up to less than 2.
class Interleaving {
 public:
  struct Turn {
    std::size_t source;
    std::int64_t earlier;  ///< Turns that this source has had.
  };

  explicit Interleaving(const std::vector<std::uint64_t>& weights) : sources_(weights.size()) {
    std::set<std::pair<std::uint64_t, std::size_t>> roots;
    for (const auto weight : weights) {
      if (weight > 0) roots.emplace(weight, nodes_.size());
      nodes_.push_back({weight});
    }
    while (roots.size() > 1) {
      const auto left = roots.extract(roots.begin()).value();
      const auto right = roots.extract(roots.begin()).value();
      roots.emplace(left.first + right.first, nodes_.size());
      nodes_.push_back({left.first + right.first, left.second, right.second});
    }
    root_ = roots.begin()->second;
  }

  Turn at(std::int64_t position) const {
    auto node = root_;
    while (node >= sources_) {
      const auto before = left_turns(node, position);
      const bool goes_left = left_turns(node, position + 1) > before;
      position = goes_left ? before : position - before;
      node = goes_left ? nodes_[node].left : nodes_[node].right;
    }
    return {node, position};
  }

  /// How many of the first `turns` each source has.
  std::vector<std::int64_t> counts(std::int64_t turns) const {
    std::vector<std::int64_t> all(nodes_.size());
    all[root_] = turns;
    for (auto node = nodes_.size(); node-- > sources_;) {
      all[nodes_[node].left] = left_turns(node, all[node]);
      all[nodes_[node].right] = all[node] - all[nodes_[node].left];
    }
    all.resize(sources_);
    return all;
  }

 private:
  struct Node {
    std::uint64_t weight;
    std::size_t left = 0;
    std::size_t right = 0;
  };

  std::int64_t left_turns(std::size_t node, std::int64_t turns) const {
    const auto whole = nodes_[node].weight;
    return static_cast<std::int64_t>(
        (static_cast<WideCount>(turns) * nodes_[nodes_[node].left].weight + whole / 2) / whole);
  }

  std::size_t sources_;
  std::vector<Node> nodes_;  ///< The sources come first.
  std::size_t root_ = 0;
};

}  // namespace lockstep::detail
