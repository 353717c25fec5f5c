#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/dealing.hpp>
#include <lockstep/data/shuffled_stream.hpp>
#include <lockstep/data/step_reader.hpp>
#include <lockstep/data/stream_reader.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string>
#include <utility>

namespace lockstep::detail {

/// The steps of streams that the user has split among the ranks. Nobody knows where they end, so each rank
/// reads ahead as if all steps were full, and the ranks compare counts when the loop reaches a step.
template <StreamSource S>
class RankStreamReader : public StepReader<SourceItem<S>> {
  using Item = SourceItem<S>;
  static constexpr bool can_restart = ShuffledStream<S>::can_restart;

 public:
  RankStreamReader(S& source, const Group& group, const FeedOptions& options)
      : group_(group),
        layout_(group.layout()),
        options_(options),
        identity_(dealt_identity(options, layout_)),
        stream_(source, shuffle_buffer_size(options.loader),
                derive_seed(options.seed, Purpose::shuffle, layout_.replica(), layout_.replicas())) {
    identity_.insert(identity_.end(),
                     {{"dataset size", "a stream on each rank"},
                      {"shuffle_buffer", std::to_string(shuffle_buffer_size(options.loader))}});
  }

  NamedTexts identity() const override { return identity_; }
  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample) const override {
    return options_.plan(std::nullopt).extent(length, tokens_per_sample);
  }

  void start(const Progress& progress) override {
    progress_ = ahead_ = progress;
    ahead_.samples = StepPlan({.batch = options_.batch}).after_steps(progress.steps).samples;
    stream_.open(progress.epoch, own_places(progress.position));
  }

  std::optional<ReadStep<Item>> read() override {
    const auto before = ahead_;
    const auto places = options_.batch.size_at(before.samples);
    const auto planned = advance(before, places, before.epoch, before.position + places);
    ahead_ = planned.after;

    ReadStep<Item> read{.keys = dealt_keys(options_.seed, before, layout_)};
    if (!can_restart) read.keys.seed = dealt_keys(options_.seed, {}, layout_).seed;
    stream_.take(own_places(ahead_.position) - own_places(before.position), read.units);
    read.exhausted = stream_.look_ahead(1) == 0;
    read.step = cut_dealt_step(planned, places, std::ssize(read.units), options_.micro_batch, layout_);
    return read;
  }

  Settled settle(const ReadStep<Item>& read, FedStep& step) override {
    const auto holdings = group_.all_gather(Holding{std::ssize(read.units), read.exhausted ? 1 : 0});
    std::int64_t size = 0;
    std::int64_t exhausted = 0;
    bool some_empty = false;
    for (const auto& holding : holdings) {
      size += holding.items;
      exhausted += holding.exhausted;
      some_empty = some_empty || holding.items == 0;
    }
    const bool drain = options_.loader.imbalance == Imbalance::drain;
    const auto before = progress_;
    if (size == 0 || (!drain && some_empty && before.position > 0)) {
      require(
          !can_restart && before.steps > 0,
          "Loader: the ranks' streams have no items for a step at position {} of epoch {}; give streams with "
          "items, and the same ones on resume",
          before.position, before.epoch);
      return Settled::ended;
    }

    ran_out_ = exhausted >= (drain ? std::ssize(holdings) : 1);
    const bool ends_epoch = ran_out_ || options_.reaches_cap(before);
    own_consumed_ = own_places(before.position) + std::ssize(read.units);
    step.plan = advance(before, size / layout_.ranks_per_replica, before.epoch + (ends_epoch ? 1 : 0),
                        ends_epoch && can_restart ? 0 : read.step.plan.after.position);
    progress_ = step.plan.after;
    return ran_out_ || (ends_epoch && can_restart) ? Settled::reopen : Settled::go_on;
  }

  void reopen(FedStep& step) override {
    if (ran_out_ && options_.loader.imbalance == Imbalance::stop_early) {
      step.left_unused =
          group_.all_reduce(stream_.count_to_end() - own_consumed_) / layout_.ranks_per_replica;
    }
    if constexpr (can_restart) start(progress_);
  }

 private:
  struct Holding {
    std::int64_t items = 0;
    std::int64_t exhausted = 0;
  };

  std::int64_t own_places(std::int64_t position) const {
    return dealt(position, layout_.replica(), layout_.replicas());
  }

  Group group_;
  Layout layout_;
  FeedOptions options_;
  NamedTexts identity_;

  ShuffledStream<S> stream_;
  Progress ahead_;  ///< Of reading. It counts every step as full.

  Progress progress_;  ///< Of the loop.
  bool ran_out_ = false;
  std::int64_t own_consumed_ = 0;
};

}  // namespace lockstep::detail
