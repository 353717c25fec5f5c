#pragma once

#include <cstdint>
#include <memory>
#include <string>
#include <vector>

namespace lockstep {

/// An order that draws each sample on its own, with replacement, in proportion to a weight. A cheap handle to
/// 8 bytes for each sample.
class SampleWeights {
 public:
  explicit SampleWeights(const std::vector<double>& weights);

  /// `labels` give each sample's class, from 0. A class is drawn in proportion to its share, however many
  /// samples it has. With no `shares`, all that have samples are drawn equally often.
  static SampleWeights by_class(const std::vector<std::int64_t>& labels,
                                const std::vector<double>& shares = {});

  std::int64_t size() const { return std::ssize(*ends_); }
  /// The index of the sample that comes after `position` others.
  std::int64_t at(std::int64_t position, std::uint64_t seed) const;
  std::string describe() const;

 private:
  std::shared_ptr<const std::vector<std::uint64_t>> ends_;  ///< Running sums of the weights.
  std::uint32_t checksum_ = 0;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/order/sample_weights_inl.hpp>
#endif
