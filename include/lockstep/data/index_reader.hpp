#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/data/sample_order.hpp>
#include <lockstep/data/shards.hpp>
#include <lockstep/data/step_reader.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <algorithm>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <string>

namespace lockstep::detail {

/// The steps of a dataset in one global order. With no size, the indices are the positions, without end.
class IndexReader : public StepReader<std::int64_t> {
 public:
  /// `shards` is null for a dataset that has none.
  IndexReader(std::optional<std::int64_t> size, const Shards* shards, const Layout& layout,
              const FeedOptions& options)
      : size_(size), layout_(layout), options_(options), plan_(options.plan(size)) {
    identity_ = {{"dataset size", size ? std::to_string(*size) : "none"}};
    if (!size) return;
    const bool shuffle = options.loader.shuffle;
    identity_.emplace_back("shuffle", shuffle ? "on" : "off");
    if (shuffle && shards != nullptr) {
      identity_.emplace_back("shards", describe(*shards));
      order_.emplace(filled_shards(*shards), options.seed, shards->shuffle());
    } else {
      order_.emplace(std::vector{Range{0, *size}}, shuffle ? std::optional(options.seed) : std::nullopt,
                     std::nullopt);
    }
  }

  NamedTexts identity() const override { return identity_; }
  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample) const override {
    return plan_.extent(length, tokens_per_sample);
  }
  void start(const Progress& progress) override { progress_ = progress; }

  std::optional<ReadStep<std::int64_t>> read() override {
    const auto planned = plan_.next(progress_);
    progress_ = planned.after;
    auto [step, own] = cut_step(planned, options_.micro_batch, layout_);
    step.left_unused = planned.after.position - planned.before.position - planned.size;
    const auto first = planned.before.position + own.begin;
    std::vector<std::int64_t> indices(static_cast<std::size_t>(own.size()));
    fill(first, indices);
    return ReadStep<std::int64_t>{step, std::move(indices), {options_.seed, first}};
  }

 private:
  void fill(std::int64_t position, std::span<std::int64_t> out) {
    if (!size_) return std::iota(out.begin(), out.end(), position);
    while (!out.empty()) {  // A carried step spans epochs.
      const auto offset = position % *size_;
      const auto part = out.first(static_cast<std::size_t>(std::min(std::ssize(out), *size_ - offset)));
      order_->fill(position / *size_, offset, part);
      out = out.subspan(part.size());
      position += std::ssize(part);
    }
  }

  std::optional<std::int64_t> size_;
  Layout layout_;
  FeedOptions options_;
  StepPlan plan_;
  NamedTexts identity_;
  std::optional<SampleOrder> order_;
  Progress progress_;
};

}  // namespace lockstep::detail
