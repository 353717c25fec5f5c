#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/data/batch_options.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/loading/feed.hpp>
#include <lockstep/run/parts.hpp>

#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Steps in which each part is one micro-batch.
template <class Part>
class Feed<Parts<Part>> {
 public:
  using Batch = Part&;

  Feed(Parts<Part> parts, const Group& group, const BatchOptions& options)
      : parts_(std::move(parts)), positions_(no_data_, group, fitted(options)) {}

  const StepOrder& order() const { return positions_.order(); }
  void start(const Progress& progress) { positions_.start(progress); }
  void pass_over(const std::function<bool(std::int64_t)>& /*is_unwanted*/) const {}
  void stop() { positions_.stop(); }
  auto next() { return positions_.next(); }
  std::vector<std::int64_t> indices(std::int64_t k) const { return {parts_.first() + k}; }
  Part& batch(std::int64_t k) const { return parts_[parts_.first() + k]; }

 private:
  BatchOptions fitted(BatchOptions options) const {
    const auto samples = add_product(0, parts_.count(), *options.micro_batch);
    const auto& batch = options.batch;
    require(batch.stages().size() == 1 && (batch.largest_size() == samples || batch.largest_size() == 1),
            "Run: batch is {}, but a step has {} parts of {} samples (micro_batch); give {}, or leave it out",
            batch.describe(), parts_.count(), *options.micro_batch, samples);
    options.batch = samples;
    options.loader.workers = 0;
    return options;
  }

  Parts<Part> parts_;
  NoData no_data_;
  Feed<NoData> positions_;
};

}  // namespace lockstep::detail
