#pragma once

#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/plan/detail/interleaving.hpp>
#include <lockstep/plan/permutation.hpp>
#include <lockstep/plan/sampling.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <functional>
#include <map>
#include <numeric>
#include <set>
#include <utility>

namespace lockstep {

LOCKSTEP_INLINE Mixture::Mixture(std::vector<MixtureSource> sources,
                                 const std::vector<MixtureStage>& later_stages)
    : sources_(std::move(sources)) {
  using detail::require;
  require(!sources_.empty(), "Mixture: there is no source; give 1 or more");
  std::vector<MixtureStage> stages(1);
  std::set<std::string> names;
  for (const auto& [name, size, weight] : sources_) {
    require(!name.empty() && names.insert(name).second,
            "Mixture: the name \"{}\" is empty or taken; give each source its own", name);
    require(size >= 1 && size <= detail::max_dataset_size - starts_.back(),
            "Mixture: {} has {} samples; give 1 or more, and 2^62 in all at most", name, size);
    starts_.push_back(starts_.back() + size);
    stages[0].weights.push_back(weight);
  }
  stages.insert(stages.end(), later_stages.begin(), later_stages.end());
  for (const auto& stage : stages) {
    const auto earlier = stages_.empty() ? -1 : stages_.back().given.from;
    require(stage.from > earlier,
            "Mixture: a stage begins at sample {}; give more than {}, where the one before does", stage.from,
            earlier);
    require(stage.weights.size() == sources_.size(),
            "Mixture: the stage from sample {} has {} weights; give {}, one for each source", stage.from,
            stage.weights.size(), sources_.size());
    auto before = stages_.empty() ? std::vector<std::int64_t>(sources_.size()) : counts(stage.from);
    stages_.push_back(
        {stage, detail::Interleaving(detail::whole_weights("Mixture", stage.weights)), std::move(before)});
  }
}

LOCKSTEP_INLINE std::size_t Mixture::source_of(std::int64_t index) const {
  detail::require(index >= 0 && index < size(), "Mixture: the index is {}; give 0 to {}", index, size() - 1);
  return static_cast<std::size_t>(std::ranges::upper_bound(starts_, index) - starts_.begin() - 1);
}

LOCKSTEP_INLINE std::vector<std::int64_t> Mixture::counts(std::int64_t samples) const {
  const auto& stage = stage_at(samples);
  auto all = stage.turns.counts(samples - stage.given.from);
  std::ranges::transform(all, stage.counts_before, all.begin(), std::plus());
  return all;
}

LOCKSTEP_INLINE std::int64_t Mixture::at(std::int64_t position, std::uint64_t seed, bool shuffle) const {
  const auto& stage = stage_at(position);
  const auto [source, earlier] = stage.turns.at(position - stage.given.from);
  const auto count = stage.counts_before[source] + earlier;
  const auto size = sources_[source].size;
  if (!shuffle) return starts_[source] + count % size;
  return starts_[source] +
         Permutation(size, derive_seed(seed, Purpose::shuffle, count / size, source)).at(count % size);
}

LOCKSTEP_INLINE std::string Mixture::describe() const {
  std::string text;
  for (const auto& source : sources_)
    text += fmt::format("{}{}", text.empty() ? "sources of " : ", ", source.size);
  for (const auto& stage : stages_)
    text += fmt::format("; from {} by {}", stage.given.from, fmt::join(stage.given.weights, ":"));
  return text;
}

LOCKSTEP_INLINE const Mixture::Stage& Mixture::stage_at(std::int64_t position) const {
  detail::require(position >= 0, "Mixture: the count of samples is {}; give 0 or more", position);
  return *(
      std::ranges::upper_bound(stages_, position, {}, [](const Stage& stage) { return stage.given.from; }) -
      1);
}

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
