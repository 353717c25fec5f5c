#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/batch_options.hpp>
#include <lockstep/data/loader_options.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/order/round_robin.hpp>
#include <lockstep/detail/order/shuffled_stream.hpp>
#include <lockstep/detail/order/source_reader.hpp>
#include <lockstep/detail/order/step_reader.hpp>
#include <lockstep/detail/order/step_share.hpp>
#include <lockstep/detail/order/stream_reader.hpp>
#include <lockstep/plan/source.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep::detail {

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
