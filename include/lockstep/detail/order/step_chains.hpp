#pragma once

#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/order/sum_tree.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>

namespace lockstep::detail {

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

  /// As SumTree's, for a micro-batch of a rank whose share begins at `first`.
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

}  // namespace lockstep::detail
