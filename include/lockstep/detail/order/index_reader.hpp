#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/batch_options.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/order/sample_order.hpp>
#include <lockstep/detail/order/shard_ranges.hpp>
#include <lockstep/detail/order/step_reader.hpp>
#include <lockstep/plan/shards.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The steps of a dataset in one global order. With no size, the indices are the positions, without end.
class IndexReader : public StepReader<std::int64_t> {
 public:
  /// `shards` is null for a dataset that has none.
  IndexReader(std::optional<std::int64_t> size, const Shards* shards, const Layout& layout,
              const BatchOptions& options)
      : size_(size), layout_(layout), options_(options), plan_(plan_of(options, size)) {
    identity_ = {{"dataset size", size ? std::to_string(*size) : "none"}};
    if (!size) {
      require_keyed_order(options, "absent");
      return;
    }
    const OrderOptions order{options.seed, options.loader.shuffle, options.loader.order,
                             options.loader.sampling};
    require_order_fits("Loader", *size, order);
    order_.emplace(*size, shards, order);
    identity_.emplace_back("shuffle", order.shuffle ? "on" : "off");
    if (order_->is_by_blocks()) identity_.emplace_back("shards", describe_shards(*shards));
    if (order_->is_drawn()) identity_.emplace_back("sampling", order_->describe_sampling());
    if (order_->is_pytorch()) identity_.emplace_back("order", "pytorch");
  }

  NamedTexts identity() const override { return identity_; }
  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                   const Progress& start) const override {
    return plan_of(options_, size_, start).extent(length, tokens_per_sample);
  }

  Progress carry_over(const Progress& saved) const override {
    if (!size_) return fit_to_cap(saved, options_);
    auto progress = fit_to_epoch(saved, size_, options_);
    progress.position = add_product(progress.position, progress.epoch, *size_);
    return progress;
  }
  void start(const Progress& progress) override { progress_ = progress; }

  std::optional<ReadStep<std::int64_t>> read() override {
    const auto planned = plan_.next(progress_);
    progress_ = planned.after;
    auto [step, own] = cut_step(planned, options_, layout_);
    step.left_unused = planned.after.position - planned.before.position - planned.size;
    const auto first = planned.before.position + own.begin;
    std::vector<std::int64_t> indices(static_cast<std::size_t>(own.size()));
    // Samples that an epoch leaves out would upset the shares.
    fill(order_ && order_->is_drawn() ? planned.before.samples + own.begin : first, indices);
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
  BatchOptions options_;
  StepPlan plan_;
  NamedTexts identity_;
  std::optional<SampleOrder> order_;
  Progress progress_;
};

}  // namespace lockstep::detail
