#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/shuffled_stream.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/source_reader.hpp>
#include <lockstep/plan/options.hpp>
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

/// The steps of streams that the user has split among the ranks. Nobody knows where they end, so each rank
/// reads ahead as if all steps were full, and the ranks compare counts when the loop reaches a step.
template <StreamSource S>
class RankStreamReader : public StepReader<SourceItem<S>> {
  using Item = SourceItem<S>;
  static constexpr bool can_restart = ShuffledStream<S>::can_restart;

 public:
  RankStreamReader(S& source, const Group& group, const BatchOptions& options)
      : group_(group),
        layout_(group.layout()),
        options_(options),
        identity_(per_rank_identity(options, layout_)),
        stream_(source, shuffle_buffer_size(options.loader),
                derive_seed(options.seed, Purpose::shuffle, layout_.replica(), layout_.replicas())) {
    identity_.insert(identity_.end(),
                     {{"dataset size", "a stream on each rank"},
                      {"shuffle_buffer", std::to_string(shuffle_buffer_size(options.loader))}});
  }

  NamedTexts identity() const override { return identity_; }
  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                   const Progress& start) const override {
    return plan_of(options_, std::nullopt, start).extent(length, tokens_per_sample);
  }

  Progress carry_over(const Progress& saved) const override {
    return can_restart ? fit_to_epoch(saved, std::nullopt, options_) : fit_to_cap(saved, options_);
  }

  void start(const Progress& progress) override {
    progress_ = ahead_ = progress;
    ahead_.samples = StepPlan({.batch = options_.batch}).after_steps(progress.steps).samples;
    stream_.open(progress.epoch, own_slots(progress.position));
  }

  std::optional<ReadStep<Item>> read() override {
    const auto before = ahead_;
    const auto slots = options_.batch.size_at(before.samples);
    const auto planned = step_from(before, slots, before.epoch, before.position + slots);
    ahead_ = planned.after;

    ReadStep<Item> read{.keys = per_rank_keys(options_.seed, before, layout_)};
    if (!can_restart) read.keys.seed = per_rank_keys(options_.seed, {}, layout_).seed;
    stream_.take(own_slots(ahead_.position) - own_slots(before.position), read.samples);
    read.exhausted = stream_.look_ahead(1) == 0;
    read.step = cut_round_robin_step(planned, slots, std::ssize(read.samples),
                                     micro_batch_of(options_, layout_), layout_);
    return read;
  }

  StepAgreement agree(const ReadStep<Item>& read, StepShare& step) override {
    const auto counts = group_.all_gather(LocalCount{std::ssize(read.samples), read.exhausted ? 1 : 0});
    std::int64_t size = 0;
    std::int64_t exhausted = 0;
    bool some_empty = false;
    for (const auto& count : counts) {
      size += count.items;
      exhausted += count.exhausted;
      some_empty = some_empty || count.items == 0;
    }
    const bool drain = options_.loader.imbalance == Imbalance::drain;
    const auto before = progress_;
    if (size == 0 || (!drain && some_empty && before.position > 0)) {
      require(
          !can_restart && before.steps > 0,
          "Loader: the ranks' streams have no items for a step at position {} of epoch {}; give streams with "
          "items, and the same ones on resume",
          before.position, before.epoch);
      return StepAgreement::ended;
    }

    ran_out_ = exhausted >= (drain ? std::ssize(counts) : 1);
    const bool ends_epoch = ran_out_ || reaches_cap(options_, before);
    own_consumed_ = own_slots(before.position) + std::ssize(read.samples);
    step.plan = step_from(before, size / layout_.ranks_per_replica, before.epoch + (ends_epoch ? 1 : 0),
                          ends_epoch && can_restart ? 0 : read.step.plan.after.position);
    progress_ = step.plan.after;
    return ran_out_ || (ends_epoch && can_restart) ? StepAgreement::reopen : StepAgreement::go_on;
  }

  void reopen(StepShare& step) override {
    if (ran_out_ && options_.loader.imbalance == Imbalance::stop_early) {
      step.left_unused =
          group_.all_reduce(stream_.count_to_end() - own_consumed_) / layout_.ranks_per_replica;
    }
    if constexpr (can_restart) start(progress_);
  }

 private:
  struct LocalCount {
    std::int64_t items = 0;
    std::int64_t exhausted = 0;
  };

  std::int64_t own_slots(std::int64_t position) const {
    return slots_of_rank(position, layout_.replica(), layout_.replicas());
  }

  Group group_;
  Layout layout_;
  BatchOptions options_;
  NamedTexts identity_;

  ShuffledStream<S> stream_;
  Progress ahead_;  ///< Of reading. It counts every step as full.

  Progress progress_;  ///< Of the loop.
  bool ran_out_ = false;
  std::int64_t own_consumed_ = 0;
};

}  // namespace lockstep::detail
