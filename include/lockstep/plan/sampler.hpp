#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/state.hpp>
#include <lockstep/plan/epoch_order.hpp>
#include <lockstep/plan/shard_batch.hpp>

#include <algorithm>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

/// How the order is shared out. A step takes consecutive positions in each.
enum class Sharding {
  strided,        ///< One index to each replica in turn, like Python's `DistributedSampler`.
  batches,        ///< One batch to each replica in turn, like Accelerate's `BatchSamplerShard`.
  split_batches,  ///< `batch_size` is the global batch, and each replica takes its part of it.
};

struct SamplerOptions {
  std::int64_t size = 0;
  Layout layout{};
  std::uint64_t seed = 0;
  bool shuffle = true;
  Remainder remainder = Remainder::pad;
  Order order = Order::keyed;
  std::int64_t batch_size = 1;  ///< For each device, unless batches are split.
  Sharding sharding = Sharding::strided;
  int devices = 1;  ///< That this process feeds.
};

/// This replica's indices into a dataset. Reaching the end of an epoch begins the next, in a new order.
class DistributedSampler {
 public:
  struct State {
    int version = 1;
    std::string order{};  ///< The options that decide the order.
    std::int64_t epoch = 0;
    std::int64_t position = 0;  ///< In the epoch, over all replicas.
    std::int64_t taken = 0;     ///< From a batch that is being iterated.
    std::string batch{};        ///< How that batch was dealt.

    void fields(auto&& field) {
      field("version", version);
      field("order", order);
      field("epoch", epoch);
      field("position", position);
      field("taken", taken);
      field("batch", batch);
    }
    bool operator==(const State&) const = default;
  };

  /// Yields the rest of the epoch. An index counts as taken from the moment that the iterator is on it.
  class Iterator {
   public:
    using value_type = std::int64_t;
    using difference_type = std::ptrdiff_t;

    explicit Iterator(DistributedSampler& sampler) : sampler_(&sampler) { ++*this; }

    std::int64_t operator*() const { return rest_.front(); }
    Iterator& operator++() {
      rest_ = rest_.size() > 1 ? rest_.subspan(1) : sampler_->look_ahead();
      if (!rest_.empty()) sampler_->take_one();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return rest_.empty(); }

   private:
    DistributedSampler* sampler_;
    std::span<const std::int64_t> rest_;
  };

  explicit DistributedSampler(const SamplerOptions& options)
      : options_(checked(options)), round_(round_of(options.batch_size)), order_(order_of(0)) {}

  const SamplerOptions& options() const { return options_; }
  std::int64_t epoch() const { return epoch_; }
  /// How much of the epoch all replicas together have taken, padding aside.
  std::int64_t position() const { return std::min(position_, options_.size); }
  bool sharded() const { return true; }

  /// This replica's indices in a whole epoch, how many of them are padding, and its batches.
  std::int64_t size() const { return round_.items_in(options_.size, options_.remainder); }
  std::int64_t padding() const { return round_.padding(options_.size % round_.size, options_.remainder); }
  std::int64_t batches() const {
    return strided() ? detail::divide_up(size(), options_.batch_size * options_.devices)
                     : round_.batches_in(options_.size, options_.remainder);
  }

  /// Goes to the start of an epoch. Setting the present one changes nothing, so it cannot undo a restore.
  void set_epoch(std::int64_t epoch) {
    if (epoch != epoch_) seek(epoch, 0, 0);
  }

  /// Goes back to the start of the present epoch.
  void reset() { seek(epoch_, 0, 0); }

  Iterator begin() { return Iterator(*this); }
  std::default_sentinel_t end() const { return {}; }

  /// Nothing, once, at the end of each epoch. All replicas give the same `batch_size`; it may change by step.
  std::optional<ShardBatch<std::int64_t>> next_batch(std::optional<std::int64_t> batch_size = {}) {
    detail::require<UsageError>(
        taken_ == 0, "DistributedSampler: {} indices of this batch were iterated; finish it first", taken_);
    const auto size = batch_size.value_or(options_.batch_size);
    const auto round = round_of(size);
    const auto left = options_.size - position_;
    if (!round.has_batch(left, options_.remainder)) {
      set_epoch(epoch_ + 1);
      return std::nullopt;
    }
    const auto rounds =
        strided() ? std::min(size * options_.devices, round.batches_in(left, options_.remainder)) : 1;
    const auto left_in_last = left - (rounds - 1) * round.size;
    const auto count = strided() ? rounds : round.dealt(left, options_.remainder).size();
    const auto first = position_ + round.share.begin;
    // Unsigned, since the positions of a huge dataset wrap after a few epochs.
    const auto epoch_start = static_cast<std::uint64_t>(epoch_) * static_cast<std::uint64_t>(options_.size);
    ShardBatch<std::int64_t> batch{
        .items = std::vector<std::int64_t>(static_cast<std::size_t>(count)),
        .padding = round.padding(left_in_last, options_.remainder),
        .first_position = static_cast<std::int64_t>(epoch_start + static_cast<std::uint64_t>(first)),
        .stride = strided() ? round.size : 1,
        .devices = options_.devices};
    order_.fill(first, batch.items, batch.stride);
    position_ += rounds * round.size;
    return batch;
  }

  /// Between batches it holds nothing about the layout, and resumes on any other.
  State state() const {
    return {.order = describe_order(),
            .epoch = epoch_,
            .position = position(),
            .taken = taken_,
            .batch = taken_ > 0 ? describe_round() : ""};
  }

  void restore(const State& state) {
    using detail::require;
    detail::require_state_version("DistributedSampler", state.version, 1);
    require(state.order == describe_order(),
            "DistributedSampler: the state is for {}, but this sampler has {}; use the same", state.order,
            describe_order());
    require(state.position >= 0 && state.position <= options_.size,
            "DistributedSampler: the state has position {}; give 0 to {}", state.position, options_.size);
    require(state.taken == 0 ||
                (state.batch == describe_round() && state.taken > 0 && state.taken < round_.share.size()),
            "DistributedSampler: the state is {} indices into {}, but this sampler deals {}; save between "
            "batches",
            state.taken, state.batch, describe_round());
    seek(state.epoch, state.position, state.taken);
  }

 private:
  static const SamplerOptions& checked(const SamplerOptions& options) {
    detail::require(options.size >= 1 && options.size <= detail::max_dataset_size,
                    "DistributedSampler: size is {}; give 1 to 2^62", options.size);
    detail::require(
        !options.shuffle || options.order == Order::keyed || options.size <= detail::max_pytorch_order_size,
        "DistributedSampler: Order::pytorch stores at most 2^32 indices, not {}; use Order::keyed",
        options.size);
    return options;
  }

  bool strided() const { return options_.sharding == Sharding::strided; }

  detail::Round round_of(std::int64_t batch_size) const {
    const auto round = detail::make_round("DistributedSampler", options_.layout, batch_size, options_.devices,
                                          options_.sharding == Sharding::split_batches);
    const auto replica = options_.layout.replica();
    return strided() ? detail::Round{options_.layout.replicas(), {replica, replica + 1}} : round;
  }

  detail::EpochOrder order_of(std::int64_t epoch) const {
    return {options_.size, options_.seed, epoch, options_.shuffle, options_.order};
  }

  std::string describe_order() const {
    if (!options_.shuffle) return fmt::format("{} samples in sequence", options_.size);
    return fmt::format("{} samples in {} order with seed {}", options_.size,
                       options_.order == Order::keyed ? "keyed" : "pytorch", options_.seed);
  }

  std::string describe_round() const {
    return fmt::format("a step of {} among {}", round_.size, options_.layout.replicas());
  }

  void seek(std::int64_t epoch, std::int64_t position, std::int64_t taken) {
    detail::require(epoch >= 0, "DistributedSampler: epoch is {}; give 0 or more", epoch);
    if (epoch != epoch_) order_ = order_of(epoch);
    epoch_ = epoch;
    position_ = position;
    taken_ = taken;
  }

  /// Some of the indices that come next. If there are none, the next epoch begins.
  std::span<const std::int64_t> look_ahead() {
    const auto left = std::max<std::int64_t>(options_.size - position_, 0);
    const bool one_a_round = round_.share.size() == 1;
    const auto available = one_a_round ? round_.items_in(left, options_.remainder)
                                       : round_.dealt(left, options_.remainder).size() - taken_;
    ahead_.resize(static_cast<std::size_t>(std::clamp<std::int64_t>(available, 0, 256)));
    order_.fill(position_ + round_.share.begin + taken_, ahead_, one_a_round ? round_.size : 1);
    if (ahead_.empty()) set_epoch(epoch_ + 1);
    return ahead_;
  }

  void take_one() {
    if (++taken_ < round_.share.size()) return;
    taken_ = 0;
    position_ += round_.size;
  }

  SamplerOptions options_;
  detail::Round round_;
  detail::EpochOrder order_;
  std::int64_t epoch_ = 0;
  std::int64_t position_ = 0;  // Where the present round begins.
  std::int64_t taken_ = 0;
  std::vector<std::int64_t> ahead_;
};

}  // namespace lockstep
