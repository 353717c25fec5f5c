#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/reading.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/detail/stream_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/source_reader.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The steps of streams that the user has split among the ranks. Nobody knows where they end, so each rank
/// reads ahead as if all steps were full, and the ranks compare counts when the loop reaches a step.
template <StreamSource S>
class RankStreamReader : public StepReader {
  using Item = SourceItem<S>;
  static constexpr bool can_restart = ShuffledStream<S>::can_restart;

 public:
  RankStreamReader(S& source, const Group& group, const ReadOptions& options)
      : group_(group),
        layout_(group.layout()),
        options_(options),
        identity_{{SourceShape::Kind::stream, std::nullopt, per_rank_shape(options, layout_)},
                  {{"shuffle_buffer", std::to_string(shuffle_buffer_size(options.loader))}}},
        stream_(source, shuffle_buffer_size(options.loader),
                derive_seed(options.seed, Purpose::shuffle, layout_.replica(), layout_.replicas())) {}

  OrderIdentity identity() const override { return identity_; }

  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                   const Progress& start) const override {
    return plan_of(options_, std::nullopt, start).extent(length, tokens_per_sample);
  }

  Progress carry_over(const Progress& saved) const override {
    return fit_to_epoch(per_rank_rule(options_), saved, std::nullopt, can_restart);
  }

  void start(const Progress& progress) override {
    progress_ = ahead_ = progress;
    ahead_.samples = full_steps_.after_steps(progress.steps).samples;
    stream_.open(progress.epoch, own_slots(progress.position));
  }

  std::optional<ReadStep> read() override {
    const auto planned = full_steps_.next(ahead_);
    ahead_ = planned.after;
    ReadStep read{.keys = per_rank_keys(options_.seed, planned.before, layout_)};
    if (!can_restart) read.keys.seed = per_rank_keys(options_.seed, {}, layout_).seed;
    std::vector<Item> items;
    stream_.take(own_slots(planned.after.position) - own_slots(planned.before.position), items);
    read.exhausted = stream_.look_ahead(1) == 0;
    read.step = cut_round_robin_step(planned, planned.size, std::ssize(items), options_, layout_);
    set_items(read, std::move(items));
    return read;
  }

  StepAgreement agree(const ReadStep& read, StepShare& step) override {
    std::int64_t samples = 0;
    int exhausted = 0, empty = 0;
    for (const auto& count :
         group_.all_gather(LocalCount{std::ssize(read.indices), read.exhausted ? 1 : 0})) {
      samples += count.items;
      exhausted += static_cast<int>(count.exhausted);
      empty += count.items == 0 ? 1 : 0;
    }
    const int ending = ranks_to_end_epoch(options_.loader.imbalance, group_.size());
    if (samples == 0 || (empty >= ending && progress_.position > 0)) {
      require(
          !can_restart && progress_.steps > 0,
          "Loader: the ranks' streams have no items for a step at position {} of epoch {}; give streams with "
          "items, and the same ones on resume",
          progress_.position, progress_.epoch);
      return StepAgreement::ended;
    }

    ran_out_ = exhausted >= ending;
    own_consumed_ = own_slots(progress_.position) + std::ssize(read.indices);
    step.plan =
        per_rank_rule(options_).next(progress_, Counted{samples, read.step.plan.after.position, ran_out_});
    progress_ = step.plan.after;
    return ran_out_ || (step.plan.ends_epoch() && can_restart) ? StepAgreement::reopen : StepAgreement::go_on;
  }

  void close(StepShare& step) override {
    if (ran_out_ && options_.loader.imbalance == Imbalance::stop_early)
      step.left_unused = group_.all_reduce(stream_.count_to_end() - own_consumed_);
  }

  void reopen() override {
    if constexpr (can_restart) start(progress_);
  }

 private:
  struct LocalCount {
    std::int64_t items = 0;
    std::int64_t exhausted = 0;
  };

  /// A step that the ranks have already read, as a StepSupply.
  struct Counted {
    std::int64_t samples;
    std::int64_t position_after;
    bool ran_out;

    std::int64_t left(const Progress& /*at*/, std::int64_t most) const { return ran_out ? 0 : most; }
    std::int64_t take(Progress& at, std::int64_t /*count*/) const {
      at.position = position_after;
      return samples;
    }
    std::int64_t epoch_start(const Progress& at) const { return can_restart ? 0 : at.position; }
  };

  std::int64_t own_slots(std::int64_t position) const {
    return slots_of_rank(position, layout_.replica(), layout_.replicas());
  }

  Group group_;
  Layout layout_;
  ReadOptions options_;
  OrderIdentity identity_;
  ShuffledStream<S> stream_;
  StepPlan full_steps_{{.batch = options_.batch}};
  Progress ahead_;     ///< How far reading has come, with every step counted as full.
  Progress progress_;  ///< How far the loop has come.
  bool ran_out_ = false;
  std::int64_t own_consumed_ = 0;
};

}  // namespace lockstep::detail
