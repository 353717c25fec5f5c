#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/dataset_readers.hpp>
#include <lockstep/data/detail/reading.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/sample_order.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/shards.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <numeric>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The steps of a dataset in one global order. With no size, the indices are the positions, without end.
class IndexReader : public StepReader {
 public:
  /// `shards` is null for a dataset that has none.
  IndexReader(std::optional<std::int64_t> size, const Shards* shards, const Layout& layout,
              const ReadOptions& options)
      : size_(size), layout_(layout), options_(options), plan_(plan_of(options, size)) {
    if (!size) {
      require_keyed_order(options, "absent");
      return;
    }
    const OrderOptions order{options.seed, options.loader.shuffle, options.loader.order,
                             options.loader.sampling, options.coarse_blocks};
    require_order_fits("Loader", *size, order);
    require_lengths_for(options.loader.lengths, *size, "Loader");
    order_.emplace(*size, shards, order);
    identity_.shape = {SourceShape::Kind::dataset, size};
    identity_.shuffling.emplace_back("shuffle", order.shuffle ? "on" : "off");
    if (order_->is_by_blocks())
      identity_.shuffling.emplace_back("shards", describe_shards(*shards, options.coarse_blocks));
    if (order_->is_drawn()) identity_.shuffling.emplace_back("sampling", order_->describe_sampling());
    if (order_->is_pytorch()) identity_.shuffling.emplace_back("order", "pytorch");
    if (options.loader.lengths) identity_.shuffling.emplace_back("lengths", "given");
  }

  OrderIdentity identity() const override { return identity_; }
  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                   const Progress& start) const override {
    return plan_of(options_, size_, start).extent(length, tokens_per_sample);
  }

  Progress carry_over(const Progress& saved) const override {
    auto progress = fit_to_epoch(global_rule(options_), saved, size_, /*restarts=*/size_.has_value());
    if (size_) progress.position = add_product(progress.position, progress.epoch, *size_);
    return progress;
  }
  void start(const Progress& progress) override { progress_ = progress; }

  std::optional<ReadStep> read() override {
    const auto planned = plan_.next(progress_);
    progress_ = planned.after;
    auto [step, own] = cut_step(planned, options_, layout_);
    step.left_unused = planned.after.position - planned.before.position - planned.size;
    // Samples that an epoch leaves out would upset the shares.
    const auto start = order_ && order_->is_drawn() ? planned.before.samples : planned.before.position;
    ReadStep read{step,
                  std::vector<std::int64_t>(static_cast<std::size_t>(own.size())),
                  {options_.seed, planned.before.position + own.begin}};
    options_.loader.lengths ? fill_sorted(start, own, read) : fill(start + own.begin, read.indices);
    return read;
  }

 private:
  void fill_sorted(std::int64_t start, Range own, ReadStep& read) {
    std::vector<std::int64_t> all(static_cast<std::size_t>(read.step.plan.size));
    fill(start, all);
    const auto offsets = order_by_length(all, options_.loader.lengths, read.step.cut);
    for (auto offset = offsets.begin() + own.begin; auto& index : read.indices) {
      index = all[static_cast<std::size_t>(*offset)];
      read.positions.push_back(read.step.plan.before.position + *offset++);
    }
  }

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
  ReadOptions options_;
  StepPlan plan_;
  OrderIdentity identity_;
  std::optional<SampleOrder> order_;
  Progress progress_;
};

struct RankFiles {
  std::vector<Range> shards{};
  std::int64_t samples = 0;
};

/// Gives the longest shard that is left to the rank with the fewest samples. Rank 0 gets the largest load.
inline std::vector<RankFiles> balance_shards(const Shards& shards, int ranks) {
  auto ranges = filled_shards(shards);
  std::stable_sort(ranges.begin(), ranges.end(), [](Range a, Range b) { return a.size() > b.size(); });
  const auto fewer = [](const RankFiles& a, const RankFiles& b) { return a.samples < b.samples; };
  std::vector<RankFiles> loads(static_cast<std::size_t>(ranks));
  for (const auto& range : ranges) {
    auto& load = *std::min_element(loads.begin(), loads.end(), fewer);
    load.shards.push_back(range);
    load.samples += range.size();
  }
  std::stable_sort(loads.rbegin(), loads.rend(), fewer);
  for (auto& load : loads) {
    std::sort(load.shards.begin(), load.shards.end(), [](Range a, Range b) { return a.begin < b.begin; });
  }
  return loads;
}

/// The steps of a dataset whose files are each read by one rank. Every rank knows every length, so
/// this needs no collective.
class RankFilesReader : public StepReader {
 public:
  RankFilesReader(const Shards& shards, const Layout& layout, const ReadOptions& options)
      : layout_(layout), options_(options), total_(shards.total()) {
    identity_.shape = {SourceShape::Kind::dataset, total_, per_rank_shape(options, layout)};
    require(total_ >= 1, "Loader: the dataset has no samples; give it some");
    identity_.shuffling = {{"shuffle", options.loader.shuffle ? "on" : "off"},
                           {"shards", describe_shards(shards, options.coarse_blocks)}};
    auto loads = balance_shards(shards, layout.replicas());
    std::vector<std::int64_t> ends;  // The position at which each rank has run out.
    for (const auto& load : loads) {
      ends.push_back(load.samples == 0 ? 0
                                       : (load.samples - 1) * std::ssize(loads) + std::ssize(lengths_) + 1);
      lengths_.push_back(load.samples);
    }
    std::ranges::sort(ends);
    first_end_ = ends.front();
    epoch_end_ =
        ends[static_cast<std::size_t>(ranks_to_end_epoch(options.loader.imbalance, layout.replicas()) - 1)];
    if (layout.rank == 0 && samples_before(epoch_end_) < total_ / 2) {
      warn(
          "Loader: ranks hold {} to {} samples, so stop_early leaves most of each epoch unused; use "
          "Imbalance::drain, fewer ranks or more even files",
          lengths_.back(), lengths_.front());
    }
    const auto seed = derive_seed(options.seed, Purpose::shuffle, layout.replica(), layout.replicas());
    order_.emplace(std::move(loads[static_cast<std::size_t>(layout.replica())].shards),
                   shuffle_of(shards, options.coarse_blocks),
                   OrderOptions{.seed = seed, .shuffle = options.loader.shuffle});
  }

  OrderIdentity identity() const override { return identity_; }

  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                   const Progress& start) const override {
    if (length.unit == Unit::samples || length.unit == Unit::tokens) {
      auto extent = plan_of(options_, std::nullopt, start).extent(length, tokens_per_sample);
      extent.plan.reset();
      if (extent.updates) extent.updates = first_reaching(&Progress::samples, *extent.samples, start).steps;
      return extent;
    }
    const auto end = first_reaching(length.unit == Unit::epochs ? &Progress::epoch : &Progress::steps,
                                    length.count, start);
    RunExtent extent{.updates = end.steps, .samples = end.samples};
    if (tokens_per_sample) extent.tokens = add_product(0, end.samples, *tokens_per_sample);
    return extent;
  }

  Progress carry_over(const Progress& saved) const override {
    return fit_to_epoch(per_rank_rule(options_), saved, epoch_end_, /*restarts=*/true);
  }

  void start(const Progress& progress) override { progress_ = progress; }

  std::optional<ReadStep> read() override {
    const auto before = progress_;
    const auto planned = plan(before);
    progress_ = planned.after;
    const auto slots = options_.batch.size_at(before.samples);
    const auto first = taken(before.position, layout_.replica());
    const auto own = taken(before.position + slots, layout_.replica()) - first;

    auto step = cut_round_robin_step(planned, slots, own, options_, layout_);
    if (planned.ends_epoch()) step.left_unused = total_ - samples_before(before.position + slots);
    std::vector<std::int64_t> indices(static_cast<std::size_t>(own));
    order_->fill(before.epoch, first, indices);
    return ReadStep{step, std::move(indices), per_rank_keys(options_.seed, before, layout_)};
  }

 private:
  std::int64_t taken(std::int64_t position, int rank) const {
    return std::min(slots_of_rank(position, rank, layout_.replicas()),
                    lengths_[static_cast<std::size_t>(rank)]);
  }

  std::int64_t samples_before(std::int64_t position) const {
    if (position <= first_end_) return position;
    std::int64_t samples = 0;
    for (int rank = 0; rank < layout_.replicas(); ++rank) samples += taken(position, rank);
    return samples;
  }

  /// The epoch's slots, as a StepSupply.
  struct Slots {
    const RankFilesReader& reader;

    std::int64_t left(const Progress& at, std::int64_t most) const {
      return std::min(most, reader.epoch_end_ - at.position);
    }
    std::int64_t take(Progress& at, std::int64_t count) const {
      at.position += count;
      return reader.samples_before(at.position) - reader.samples_before(at.position - count);
    }
    std::int64_t epoch_start(const Progress& /*at*/) const { return 0; }
  };

  PlannedStep plan(const Progress& before) const {
    return per_rank_rule(options_).next(before, Slots{*this});
  }

  /// Goes step by step until the batch stops changing; from then on epochs are alike, and are skipped in one
  /// jump.
  Progress first_reaching(std::int64_t Progress::* count, std::int64_t target, Progress progress) const {
    while (progress.*count < target) {
      const auto start = progress;
      while (progress.*count < target && progress.epoch == start.epoch) progress = plan(progress).after;
      if (progress.*count >= target || start.steps_in_epoch > 0 ||
          start.samples < options_.batch.stages().back().from)
        continue;
      const auto epochs = (target - 1 - progress.*count) / (progress.*count - start.*count);
      progress.epoch += epochs;
      progress.steps = add_product(progress.steps, epochs, progress.steps - start.steps);
      progress.samples = add_product(progress.samples, epochs, progress.samples - start.samples);
    }
    return progress;
  }

  Layout layout_;
  ReadOptions options_;
  OrderIdentity identity_;
  std::int64_t total_;
  std::vector<std::int64_t> lengths_;
  std::int64_t first_end_ = 0;
  std::int64_t epoch_end_ = 0;
  std::optional<SampleOrder> order_;
  Progress progress_;
};

LOCKSTEP_INLINE std::unique_ptr<StepReader> make_position_reader(const Layout& layout,
                                                                 const ReadOptions& options) {
  return std::make_unique<IndexReader>(std::nullopt, nullptr, layout, options);
}

LOCKSTEP_INLINE std::unique_ptr<StepReader> make_dataset_reader(std::int64_t size, const Layout& layout,
                                                                const ReadOptions& options) {
  require(options.loader.reading != Reading::per_rank,
          "Loader: Reading::per_rank shares out files; give the dataset a shards(), or use Reading::global");
  return std::make_unique<IndexReader>(size, nullptr, layout, options);
}

LOCKSTEP_INLINE std::unique_ptr<StepReader> make_shards_reader(std::int64_t size, const Shards& shards,
                                                               const Layout& layout,
                                                               const ReadOptions& options) {
  require(shards.total() == size,
          "Loader: the dataset's size() is {}, but its shards hold {}; make them agree", size,
          shards.total());
  if (options.loader.reading == Reading::per_rank)
    return std::make_unique<RankFilesReader>(shards, layout, options);
  return std::make_unique<IndexReader>(size, &shards, layout, options);
}

}  // namespace lockstep::detail
