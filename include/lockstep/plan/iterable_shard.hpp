#pragma once

#include <lockstep/core/detail/job_size.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/plan/detail/source_reader.hpp>
#include <lockstep/plan/detail/step_rule.hpp>
#include <lockstep/plan/options.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <memory>
#include <optional>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep {

struct ShardOptions {
  std::int64_t batch_size = 1;        ///< For each device, unless batches are split.
  Layout layout{.is_stated = false};  ///< Required in a job of several ranks.
  bool drop_last = false;             ///< Leaves a short last step out, where it would be padded.
  bool split_batches = false;         ///< `batch_size` is the global batch.
  int devices = 1;                    ///< The devices that this process feeds.
  /// The source holds only this replica's items. A source can say so itself, with `sharded()`.
  bool already_sharded = false;
  /// Ends each epoch after so many batches, which keeps sources that are already sharded in step.
  std::optional<std::int64_t> max_steps_per_epoch{};
};

/// This replica's batches from a stream that every replica reads. Borrows a named source, owns a temporary.
template <class Source>
  requires StreamSource<std::remove_reference_t<Source>>
class IterableDatasetShard {
  using Stream = std::remove_reference_t<Source>;
  using Reader = detail::SourceReader<Stream>;

 public:
  using Item = typename Reader::Item;
  using Batch = ShardBatch<Item>;

  struct State {
    int version = 1;
    std::int64_t epoch = 0;
    std::int64_t position = 0;  ///< Items of the source that this epoch has used.
    std::int64_t batches = 0;   ///< In this epoch.
    int sharded_among = 0;      ///< The replicas, if the source is already sharded.

    void fields(auto&& field) {
      field("version", version);
      field("epoch", epoch);
      field("position", position);
      field("batches", batches);
      field("sharded_among", sharded_among);
    }
    bool operator==(const State&) const = default;
  };

  /// Yields the batches that are left in the epoch.
  class Iterator {
   public:
    using value_type = Batch;
    using difference_type = std::ptrdiff_t;

    explicit Iterator(IterableDatasetShard& shard) : shard_(&shard), batch_(shard.next_batch()) {}

    Batch& operator*() const { return *batch_; }
    Iterator& operator++() {
      batch_ = shard_->next_batch();
      return *this;
    }
    void operator++(int) { ++*this; }
    bool operator==(std::default_sentinel_t) const { return !batch_; }

   private:
    IterableDatasetShard* shard_;
    mutable std::optional<Batch> batch_;
  };

  IterableDatasetShard(Source&& source, const ShardOptions& options)
      : held_(std::make_unique<Held>(std::forward<Source>(source))),
        reader_(held_->source),
        options_(options) {
    round_of(options.batch_size);
    detail::require(options.max_steps_per_epoch.value_or(1) >= 1,
                    "IterableDatasetShard: max_steps_per_epoch is {}; give 1 or more",
                    options.max_steps_per_epoch.value_or(1));
    if (options.already_sharded || detail::source_is_sharded(held_->source)) {
      state_.sharded_among = options.layout.replicas();
    } else {
      detail::require_stated(options.layout, "IterableDatasetShard");
    }
  }

  IterableDatasetShard(IterableDatasetShard&&) = default;
  IterableDatasetShard& operator=(IterableDatasetShard&&) = default;

  std::int64_t epoch() const { return state_.epoch; }
  bool sharded() const { return true; }

  /// This replica's batches in a whole epoch, if the source has a size.
  std::optional<std::int64_t> batches() const {
    const auto items = reader_.size();
    if (!items) return std::nullopt;
    const auto count = round_of(options_.batch_size).batches_in(*items, tail());
    return std::min(count, options_.max_steps_per_epoch.value_or(count));
  }

  /// Goes to the start of an epoch. Setting the present one changes nothing, so it cannot undo a restore.
  void set_epoch(std::int64_t epoch) {
    if (epoch == state_.epoch) return;
    restore({.epoch = epoch, .sharded_among = state_.sharded_among});
  }

  /// Goes back to the start of the present epoch.
  void reset() { restore({.epoch = state_.epoch, .sharded_among = state_.sharded_among}); }

  Iterator begin() { return Iterator(*this); }
  std::default_sentinel_t end() const { return {}; }

  /// Nothing, once, at the end of each epoch. All replicas give the same `batch_size`; it may change by step.
  std::optional<Batch> next_batch(std::optional<std::int64_t> batch_size = {}) {
    const auto round = round_of(batch_size.value_or(options_.batch_size));
    std::optional<Batch> batch;
    if (state_.batches < options_.max_steps_per_epoch.value_or(state_.batches + 1)) batch = read(round);
    if (batch) {
      ++state_.batches;
    } else {
      set_epoch(state_.epoch + 1);
    }
    return batch;
  }

  State state() const { return state_; }

  /// The next batch skips to the saved position. A source with no `skip` is read up to it.
  void restore(const State& state) {
    detail::require_state_version("IterableDatasetShard", state.version, 1);
    detail::require(state.sharded_among == state_.sharded_among,
                    "IterableDatasetShard: the state is of a source sharded among {} replicas, this one "
                    "among {} (0: not sharded); resume on the same layout",
                    state.sharded_among, state_.sharded_among);
    detail::require(state.epoch >= 0 && state.position >= 0 && state.batches >= 0,
                    "IterableDatasetShard: the epoch is {}, the position {} and the batch {}; give 0 or more",
                    state.epoch, state.position, state.batches);
    state_ = state;
    reader_in_sync_ = false;
    exhausted_ = false;
  }

 private:
  /// On the heap, so that iterators into the source survive a move of the shard.
  struct Held {
    explicit Held(Source&& given) : source(std::forward<Source>(given)) {}
    Source source;
  };

  /// Padding is read again from a source that can restart, and otherwise copied as it goes by.
  static constexpr bool keeps_first_items = !Reader::can_restart && detail::can_copy<Item>();

  detail::Tail tail() const { return options_.drop_last ? detail::Tail::drop : detail::Tail::pad; }

  detail::Round round_of(std::int64_t batch_size) const {
    const auto round = detail::make_round("IterableDatasetShard", options_.layout, batch_size,
                                          options_.devices, options_.split_batches);
    if (state_.sharded_among == 0) return round;
    detail::require(round.share.size() > 0,
                    "IterableDatasetShard: a batch of {} leaves a sharded source unread; give {} or more",
                    batch_size, state_.sharded_among);
    return {round.share.size(), {0, round.share.size()}};
  }

  std::optional<Batch> read(const detail::Round& round) {
    if (exhausted_) return std::nullopt;
    if (!reader_in_sync_) seek(round);
    Batch batch{.first_position = state_.position + round.share.begin, .devices = options_.devices};
    if (state_.sharded_among > 0) {  // Replicas take turns, so that no two items share a position.
      batch.stride = state_.sharded_among;
      batch.first_position = batch.first_position * batch.stride + options_.layout.replica();
    }
    // The length of an epoch may be unknown, so epochs begin 2^40 positions apart.
    batch.first_position ^= static_cast<std::int64_t>(static_cast<std::uint64_t>(state_.epoch) << 40);
    pass(round.share.begin);
    take(round.share.size(), batch.items);
    pass(round.size - round.share.end);

    const auto found = reader_.position() - state_.position;
    state_.position += found;
    exhausted_ = found < round.size;
    if (!round.has_batch(found, tail())) return std::nullopt;
    const auto real = std::ssize(batch.items);
    pad(batch.items, round.share.size(), std::max<std::int64_t>(round.share.begin - found, 0));
    batch.padding = std::ssize(batch.items) - real;
    return batch;
  }

  void seek(const detail::Round& round) {
    reader_.restart(state_.epoch);
    first_items_.clear();
    if (keeps_first_items && !options_.drop_last) {
      const auto size = reader_.size();
      const auto in_last_round = size ? (*size - state_.position) % round.size : 1;
      first_items_wanted_ = in_last_round == 0 ? 0 : round.share.end - in_last_round;
    }
    pass(state_.position);
    detail::require(reader_.position() == state_.position,
                    "IterableDatasetShard: the state is at item {}, but the source has only {}; use the same",
                    state_.position, reader_.position());
    reader_in_sync_ = true;
  }

  std::optional<Item> next_item() {
    auto item = reader_.next();
    if constexpr (keeps_first_items) {
      if (item && std::ssize(first_items_) < first_items_wanted_) first_items_.push_back(*item);
    }
    return item;
  }

  void pass(std::int64_t count) {
    while (count > 0 && std::ssize(first_items_) < first_items_wanted_ && next_item()) --count;
    reader_.skip(count);
  }

  void take(std::int64_t count, std::vector<Item>& items) {
    for (; count > 0; --count) {
      auto item = next_item();
      if (!item) return;
      items.push_back(std::move(*item));
    }
  }

  /// Fills `items` up to `size` with the epoch's items from `first` on, going round as often as it takes.
  void pad(std::vector<Item>& items, std::int64_t size, std::int64_t first) {
    if constexpr (Reader::can_restart) {
      for (first %= state_.position; std::ssize(items) < size; first = 0) {
        const auto before = items.size();
        reader_.restart(state_.epoch);
        reader_.skip(first);
        take(size - std::ssize(items), items);
        detail::require<UsageError>(items.size() > before,
                                    "IterableDatasetShard: the source is empty when read again for padding; "
                                    "make reset() go back to its first item, or set drop_last");
      }
    } else if constexpr (keeps_first_items) {
      while (std::ssize(items) < size && !first_items_.empty()) {
        items.push_back(first_items_[static_cast<std::size_t>(first++) % first_items_.size()]);
      }
    }
  }

  std::unique_ptr<Held> held_;
  Reader reader_;
  ShardOptions options_;
  State state_;
  bool reader_in_sync_ = false;  // Whether the reader is where the state says.
  bool exhausted_ = false;
  std::vector<Item> first_items_;
  std::int64_t first_items_wanted_ = 0;
};

template <class Source>
IterableDatasetShard(Source&&, const ShardOptions&) -> IterableDatasetShard<Source>;

}  // namespace lockstep
