#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/plan/lengths.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Samples cut into micro-batches of `most`, and a shorter last one.
class MicroBatches {
 public:
  MicroBatches() = default;
  /// BatchNorm can take no statistics from one sample. So `for_batch_norm`, such a last micro-batch gets half
  /// of the one before, or joins it if that has only 2.
  MicroBatches(std::int64_t samples, std::int64_t most, bool for_batch_norm = false)
      : samples_(samples), most_(most), count_(divide_up(samples, most)), last_((count_ - 1) * most) {
    if (!for_batch_norm || samples <= most || samples % most != 1) return;
    if (most == 2) --count_;
    last_ = samples - (most == 2 ? 3 : (most + 1) / 2);
  }

  std::int64_t count() const { return count_; }

  /// The samples of some consecutive micro-batches.
  Range samples_of(Range micro_batches) const {
    return {start(micro_batches.begin), start(micro_batches.end)};
  }

 private:
  std::int64_t start(std::int64_t index) const {
    return index >= count_ ? samples_ : index + 1 == count_ ? last_ : index * most_;
  }

  std::int64_t samples_ = 0;
  std::int64_t most_ = 1;
  std::int64_t count_ = 0;
  std::int64_t last_ = 0;  ///< Where the last micro-batch begins.
};

/// Offsets into a step's `indices`, in an order that gives each micro-batch like lengths. Micro-batches take
/// the longest and the shortest that are left in turn, so any consecutive share of them has like work.
inline std::vector<std::int64_t> order_by_length(std::span<const std::int64_t> indices,
                                                 const SampleLengths& lengths, const MicroBatches& cut) {
  std::vector<std::pair<std::int64_t, std::int64_t>> sorted;
  sorted.reserve(indices.size());
  for (const auto index : indices) sorted.emplace_back(lengths.of(index), std::ssize(sorted));
  std::ranges::sort(sorted);
  std::vector<std::int64_t> offsets;
  offsets.reserve(indices.size());
  std::size_t shortest = 0, longest = sorted.size();
  for (std::int64_t k = 0; k < cut.count(); ++k) {
    for (auto left = cut.samples_of({k, k + 1}).size(); left > 0; --left)
      offsets.push_back(sorted[k % 2 == 0 ? --longest : shortest++].second);
  }
  return offsets;
}

}  // namespace lockstep::detail
