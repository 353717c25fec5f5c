#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/batch_options.hpp>
#include <lockstep/data/loader_options.hpp>
#include <lockstep/detail/base/counts.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/order/shuffled_stream.hpp>
#include <lockstep/detail/order/source_reader.hpp>
#include <lockstep/detail/order/step_reader.hpp>
#include <lockstep/plan/source.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <fmt/format.h>

#include <cstdint>
#include <iterator>
#include <optional>
#include <string>
#include <vector>

namespace lockstep::detail {

inline std::int64_t shuffle_buffer_size(const LoaderOptions& options) {
  return options.shuffle ? options.shuffle_buffer : 0;
}

/// The steps of a stream that every rank reads whole: those that a dataset of the same items would have.
template <StreamSource S>
class StreamReader : public StepReader<SourceItem<S>> {
  using Item = SourceItem<S>;
  static constexpr bool can_restart = ShuffledStream<S>::can_restart;

 public:
  StreamReader(S& source, const Layout& layout, const BatchOptions& options)
      : stream_(source, shuffle_buffer_size(options.loader), options.seed),
        size_(stream_.size()),
        layout_(layout),
        options_(options) {
    require_keyed_order(options, "a stream");
  }

  NamedTexts identity() const override {
    return {{"dataset size", size_ ? fmt::format("a stream of {}", *size_) : "a stream"},
            {"shuffle_buffer", std::to_string(shuffle_buffer_size(options_.loader))}};
  }
  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                   const Progress& start) const override {
    auto planned = start;
    if (size_.value_or(0) > 0) planned.position = add_product(start.position % *size_, start.epoch, *size_);
    return plan_of(options_, size_, planned).extent(length, tokens_per_sample);
  }

  Progress carry_over(const Progress& saved) const override {
    return can_restart ? fit_to_epoch(saved, size_, options_) : fit_to_cap(saved, options_);
  }

  void start(const Progress& progress) override {
    progress_ = progress;
    restart_due_ = false;
    require(
        stream_.open(progress.epoch, progress.position),
        "Loader: the stream has fewer than the {} items that the run has consumed; give the same stream as "
        "before, at its start",
        progress.position);
  }

  std::optional<ReadStep<Item>> read() override {
    const auto before = progress_;
    const auto wanted = options_.batch.size_at(before.samples);
    if (restart_due_) restart();
    const auto least = options_.epoch_end == EpochEnd::drop ? wanted : 1;
    if (stream_.look_ahead(least) < least) {
      require(!can_restart && before.steps > 0,
              "Loader: epoch {} of the stream has {} items, too few for a step; give it {} or more",
              before.epoch, stream_.look_ahead(least), least);
      return std::nullopt;
    }

    std::vector<Item> items;
    const auto left = gather(wanted, items);
    if (progress_.epoch == before.epoch && reaches_cap(options_, before)) end_epoch();
    const auto planned = step_from(before, std::ssize(items), progress_.epoch, progress_.position);
    auto [step, own] = cut_step(planned, options_, layout_);
    step.left_unused = left;
    progress_ = planned.after;

    const auto first = std::make_move_iterator(items.begin());
    return ReadStep<Item>{
        step, {first + own.begin, first + own.end}, {options_.seed, before.samples + own.begin}};
  }

 private:
  /// Takes a step's items and moves past them. Returns how many the end of the epoch drops.
  std::int64_t gather(std::int64_t wanted, std::vector<Item>& items) {
    const auto needed_next =
        options_.epoch_end == EpochEnd::drop ? options_.batch.size_at(progress_.samples + wanted) : 1;
    while (true) {
      const auto had = std::ssize(items);
      stream_.take(wanted - had, items);
      require(std::ssize(items) > had, "Loader: epoch {} of the stream has no items; give it some",
              progress_.epoch);
      progress_.position += std::ssize(items) - had;
      const auto left = stream_.look_ahead(needed_next);
      if (left == needed_next) return 0;
      end_epoch();
      if (!can_restart || options_.epoch_end != EpochEnd::carry || std::ssize(items) == wanted) return left;
      restart();
    }
  }

  /// The stream is left alone until another step is asked for.
  void end_epoch() {
    ++progress_.epoch;
    if constexpr (can_restart) {
      progress_.position = 0;
      restart_due_ = true;
    }
  }

  void restart() {
    stream_.open(progress_.epoch, 0);
    restart_due_ = false;
  }

  ShuffledStream<S> stream_;
  std::optional<std::int64_t> size_;
  Layout layout_;
  BatchOptions options_;
  Progress progress_;
  bool restart_due_ = false;
};

}  // namespace lockstep::detail
