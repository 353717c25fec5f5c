#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/plan/detail/sample_order.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/plan/detail/step_rule.hpp>
#include <lockstep/plan/lengths.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/sampling.hpp>
#include <lockstep/plan/shards.hpp>

#include <algorithm>
#include <cstddef>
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
  Layout layout{.is_stated = false};  ///< Required in a job of several ranks.
  std::uint64_t seed = 0;
  bool shuffle = true;
  std::optional<Remainder> remainder{};  ///< Left out: `uneven`, or `pad` with `Order::pytorch`.
  Order order = Order::keyed;
  std::int64_t batch_size = 1;  ///< For each device, unless batches are split.
  Sharding sharding = Sharding::strided;
  int devices = 1;  ///< The devices that this process feeds.
  /// The dataset's files, as its `shards()` gives them: they are then shuffled in blocks, and `size` may be
  /// left out.
  std::optional<Shards> shards{};
  /// With `split_batches`: each replica takes whole micro-batches of this size, the same ones as in a `Run`.
  std::optional<std::int64_t> micro_batch{};
  Sampling sampling{};
  /// With `micro_batch`: that of the `DataParallel`, since it decides which micro-batches a replica has.
  std::optional<int> max_ranks{};
  SampleLengths lengths{};  ///< With `micro_batch`: each step is sorted by them.
};

/// A step over all replicas.
struct StepSize {
  std::int64_t samples = 0;        ///< Real samples, padding aside.
  std::int64_t micro_batches = 0;  ///< 0 for a sampler with no `micro_batch`.
};

/// This replica's indices into a dataset. Reaching the end of an epoch begins the next, in a new order.
class DistributedSampler {
 public:
  struct State {
    int version = 1;
    std::string order{};  ///< The options that decide the order.
    std::int64_t epoch = 0;
    std::int64_t position = 0;  ///< In the epoch, over all replicas.
    std::int64_t taken = 0;     ///< Indices taken from a batch that is being iterated.
    std::string batch{};        ///< How that batch was shared out.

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

  explicit DistributedSampler(const SamplerOptions& options);

  const SamplerOptions& options() const { return options_; }
  std::int64_t epoch() const { return epoch_; }
  /// How much of the epoch all replicas together have taken, padding aside.
  std::int64_t position() const { return std::min(position_, options_.size); }
  bool sharded() const { return true; }

  /// This replica's indices in a whole epoch, how many of them are padding, and its batches.
  std::int64_t size() const;
  std::int64_t padding() const { return round_.padding(options_.size % round_.size, tail()); }
  std::int64_t batches() const;

  /// Goes to the start of an epoch. Setting the present one changes nothing, so it cannot undo a restore.
  void set_epoch(std::int64_t epoch);

  /// Goes back to the start of the present epoch.
  void reset() { seek(epoch_, 0, 0); }

  Iterator begin();
  std::default_sentinel_t end() const { return {}; }

  /// Nothing, once, at the end of each epoch. All replicas get as many batches, though the last may be empty.
  /// All give the same `batch_size`; it may change by step.
  std::optional<ShardBatch<std::int64_t>> next_batch(std::optional<std::int64_t> batch_size = {});
  /// The step that the latest batch is a part of.
  StepSize last_step() const { return last_step_; }

  /// Between batches the state holds nothing about the layout, and resumes on any other.
  State state() const;

  void restore(const State& state);

 private:
  static SamplerOptions checked(SamplerOptions options);

  detail::Tail tail() const { return detail::tail_of(*options_.remainder); }
  bool strided() const { return options_.sharding == Sharding::strided; }

  /// `left` is what remains of the epoch: a short last step is cut into micro-batches anew.
  detail::Round round_of(std::int64_t batch_size, std::int64_t left = 0) const;

  detail::SampleOrder make_order() const;

  /// Gives `batch` this replica's part of a step of `samples`, once that is sorted.
  void sort_by_length(ShardBatch<std::int64_t>& batch, std::int64_t first, std::int64_t samples);

  std::string describe_order() const;
  std::string describe_round() const;
  void seek(std::int64_t epoch, std::int64_t position, std::int64_t taken);

  /// Some of the indices that come next. If there are none, the next epoch begins.
  std::span<const std::int64_t> look_ahead();

  void take_one() {
    if (++taken_ < round_.share.size()) return;
    taken_ = 0;
    position_ += round_.size;
  }

  SamplerOptions options_;
  detail::Round round_;
  bool coarse_blocks_ = false;
  detail::SampleOrder order_;
  std::int64_t epoch_ = 0;
  std::int64_t position_ = 0;  // Where the present round begins.
  std::int64_t taken_ = 0;
  std::vector<std::int64_t> ahead_;
  StepSize last_step_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/plan/sampler_inl.hpp>
#endif
