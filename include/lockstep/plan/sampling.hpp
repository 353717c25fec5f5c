#pragma once

#include <lockstep/plan/detail/interleaving.hpp>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <variant>
#include <vector>

namespace lockstep {

struct MixtureSource {
  std::string name{};
  std::int64_t size = 0;
  double weight = 1;  ///< The source's share is its weight over the sum of all.
};

/// Other weights, one for each source, from a count of consumed samples on.
struct MixtureStage {
  std::int64_t from = 0;
  std::vector<double> weights{};
};

/// An order over a dataset that holds several sources, one after another. From the start of a stage, each
/// source is always within 2 samples of its share. Each goes through shuffled epochs of its own.
class Mixture {
 public:
  explicit Mixture(std::vector<MixtureSource> sources, const std::vector<MixtureStage>& later_stages = {});

  const std::vector<MixtureSource>& sources() const { return sources_; }
  /// The samples of all the sources together.
  std::int64_t size() const { return starts_.back(); }
  /// Which source holds an index of the dataset.
  std::size_t source_of(std::int64_t index) const;
  /// How many of the first `samples` each source gives.
  std::vector<std::int64_t> counts(std::int64_t samples) const;
  /// The index of the sample that comes after `position` others.
  std::int64_t at(std::int64_t position, std::uint64_t seed, bool shuffle = true) const;
  std::string describe() const;

 private:
  struct Stage {
    MixtureStage given;
    detail::Interleaving turns;
    std::vector<std::int64_t> counts_before;
  };

  const Stage& stage_at(std::int64_t position) const;

  std::vector<MixtureSource> sources_;
  std::vector<std::int64_t> starts_{0};
  std::vector<Stage> stages_;
};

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

/// How often each sample comes. By default, once an epoch. Otherwise an epoch is as many draws as the dataset
/// has samples.
using Sampling = std::variant<std::monostate, Mixture, SampleWeights>;

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/plan/sampling_inl.hpp>
#endif
