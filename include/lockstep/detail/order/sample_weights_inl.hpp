#pragma once

#include <lockstep/core/seed.hpp>
#include <lockstep/detail/base/crc32c.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/order/interleaving.hpp>
#include <lockstep/plan/sample_weights.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

namespace lockstep {

LOCKSTEP_INLINE SampleWeights::SampleWeights(const std::vector<double>& weights) {
  auto ends = detail::whole_weights("SampleWeights", weights);
  std::partial_sum(ends.begin(), ends.end(), ends.begin());
  checksum_ = detail::crc32c(ends.data(), ends.size() * sizeof(ends[0]));
  ends_ = std::make_shared<const std::vector<std::uint64_t>>(std::move(ends));
}

LOCKSTEP_INLINE SampleWeights SampleWeights::by_class(const std::vector<std::int64_t>& labels,
                                                      const std::vector<double>& shares) {
  std::map<std::int64_t, double> members;
  for (const auto label : labels) {
    detail::require(shares.empty() || (label >= 0 && label < std::ssize(shares)),
                    "SampleWeights: a label is {}; give 0 to {}, or more shares", label,
                    std::ssize(shares) - 1);
    ++members[label];
  }
  for (std::int64_t label = 0; const double share : shares) {
    detail::require(share == 0 || members.contains(label),
                    "SampleWeights: class {} has the share {}, but no sample; give it 0", label, share);
    ++label;
  }
  std::vector<double> weights(labels.size());
  std::ranges::transform(labels, weights.begin(), [&](std::int64_t label) {
    return (shares.empty() ? 1 : shares[static_cast<std::size_t>(label)]) / members[label];
  });
  return SampleWeights(weights);
}

LOCKSTEP_INLINE std::int64_t SampleWeights::at(std::int64_t position, std::uint64_t seed) const {
  const auto draw = static_cast<std::uint64_t>(
      detail::WideCount{derive_seed(seed, Purpose::draw, position)} * ends_->back() >> 64);
  return std::ranges::upper_bound(*ends_, draw) - ends_->begin();
}

LOCKSTEP_INLINE std::string SampleWeights::describe() const {
  return fmt::format("weights with checksum {:08x}", checksum_);
}

}  // namespace lockstep
