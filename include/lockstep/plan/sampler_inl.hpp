#pragma once

#include <lockstep/core/detail/job_size.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/plan/detail/sample_order.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/plan/detail/step_rule.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/sampler.hpp>
#include <lockstep/plan/shards.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE DistributedSampler::DistributedSampler(const SamplerOptions& options)
    : options_(checked(options)), round_(round_of(options.batch_size)), order_(make_order()) {}

LOCKSTEP_INLINE detail::SampleOrder DistributedSampler::make_order() const {
  return {options_.size,
          options_.shards ? &*options_.shards : nullptr,
          {options_.seed, options_.shuffle, options_.order, options_.sampling, coarse_blocks_}};
}

LOCKSTEP_INLINE std::int64_t DistributedSampler::size() const {
  const auto rest = options_.size % round_.size;
  return options_.size / round_.size * round_.share.size() +
         round_of(options_.batch_size, rest).items_in(rest, tail());
}

LOCKSTEP_INLINE std::int64_t DistributedSampler::batches() const {
  if (strided())
    return detail::divide_up(round_.batches_in(options_.size, tail()),
                             options_.batch_size * options_.devices);
  const auto rest = options_.size % round_.size;
  return options_.size / round_.size + round_of(options_.batch_size, rest).batches_in(rest, tail());
}

LOCKSTEP_INLINE void DistributedSampler::set_epoch(std::int64_t epoch) {
  if (epoch != epoch_) seek(epoch, 0, 0);
}

LOCKSTEP_INLINE DistributedSampler::Iterator DistributedSampler::begin() {
  detail::require<UsageError>(!options_.micro_batch,
                              "DistributedSampler: with a micro_batch, a replica's part differs from step "
                              "to step; call next_batch()");
  return Iterator(*this);
}

LOCKSTEP_INLINE std::optional<ShardBatch<std::int64_t>> DistributedSampler::next_batch(
    std::optional<std::int64_t> batch_size) {
  detail::require<UsageError>(
      taken_ == 0, "DistributedSampler: {} indices of this batch were iterated; finish it first", taken_);
  const auto size = batch_size.value_or(options_.batch_size);
  const auto left = options_.size - position_;
  const auto round = round_of(size, left);
  if (!round.has_batch(left, tail())) {
    set_epoch(epoch_ + 1);
    return std::nullopt;
  }
  const auto rounds = strided() ? std::min(size * options_.devices, round.batches_in(left, tail())) : 1;
  const auto left_in_last = left - (rounds - 1) * round.size;
  const auto count = (rounds - 1) + round.taken_share(left_in_last, tail()).size();
  const auto first = position_ + round.share.begin;
  // Unsigned, since the positions of a huge dataset wrap after a few epochs.
  const auto epoch_start = static_cast<std::uint64_t>(epoch_) * static_cast<std::uint64_t>(options_.size);
  ShardBatch<std::int64_t> batch{
      .items = std::vector<std::int64_t>(static_cast<std::size_t>(count)),
      .padding = round.padding(left_in_last, tail()),
      .first_position = static_cast<std::int64_t>(epoch_start + static_cast<std::uint64_t>(first)),
      .stride = strided() ? round.size : 1,
      .devices = options_.devices};
  order_.fill(epoch_, first, batch.items, batch.stride);
  if (options_.lengths) sort_by_length(batch, round.share.begin, std::min(round.size, left));
  position_ += rounds * round.size;
  last_step_ = {
      .samples = std::min(rounds * round.size, left),
      .micro_batches = options_.micro_batch ? detail::divide_up(round.size, *options_.micro_batch) : 0};
  return batch;
}

LOCKSTEP_INLINE void DistributedSampler::sort_by_length(ShardBatch<std::int64_t>& batch, std::int64_t first,
                                                        std::int64_t samples) {
  std::vector<std::int64_t> step(static_cast<std::size_t>(samples));
  order_.fill(epoch_, position_, step);
  const auto sorted = detail::order_by_length(step, options_.lengths, {samples, *options_.micro_batch});
  for (auto slot = first; auto& item : batch.items) {
    // Padding stays last.
    const auto offset = slot < samples ? sorted[static_cast<std::size_t>(slot)] : slot;
    if (slot++ < samples) item = step[static_cast<std::size_t>(offset)];
    batch.offsets.push_back(offset - first);
  }
}

LOCKSTEP_INLINE DistributedSampler::State DistributedSampler::state() const {
  return {.order = describe_order(),
          .epoch = epoch_,
          .position = position(),
          .taken = taken_,
          .batch = taken_ > 0 ? describe_round() : ""};
}

LOCKSTEP_INLINE void DistributedSampler::restore(const State& state) {
  using detail::require;
  detail::require_state_version("DistributedSampler", state.version, 1);
  if (const bool coarse = detail::names_coarse_blocks(state.order); coarse != coarse_blocks_) {
    auto other = *this;
    other.coarse_blocks_ = coarse;
    other.order_ = other.make_order();
    if (other.describe_order() == state.order) *this = std::move(other);
  }
  require(state.order == describe_order(),
          "DistributedSampler: the state is for {}, but this sampler has {}; use the same", state.order,
          describe_order());
  require(state.position >= 0 && state.position <= options_.size,
          "DistributedSampler: the state has position {}; give 0 to {}", state.position, options_.size);
  require(state.taken == 0 ||
              (state.batch == describe_round() && state.taken > 0 && state.taken < round_.share.size()),
          "DistributedSampler: the state is {} indices into {}, but this sampler takes {}; save between "
          "batches",
          state.taken, state.batch, describe_round());
  seek(state.epoch, state.position, state.taken);
}

LOCKSTEP_INLINE SamplerOptions DistributedSampler::checked(SamplerOptions options) {
  using detail::require;
  detail::require_stated(options.layout, "DistributedSampler");
  if (!options.remainder)
    options.remainder = options.order == Order::pytorch ? Remainder::pad : Remainder::uneven;
  if (const auto& shards = options.shards) {
    require(options.size == 0 || options.size == shards->total(),
            "DistributedSampler: size is {}, but the shards hold {}; leave size out", options.size,
            shards->total());
    options.size = shards->total();
  }
  require(options.size >= 1 && options.size <= detail::max_dataset_size,
          "DistributedSampler: size is {}; give 1 to 2^62", options.size);
  detail::require_order_fits("DistributedSampler", options.size,
                             {options.seed, options.shuffle, options.order, options.sampling});
  if (const auto& micro_batch = options.micro_batch) {
    require(*micro_batch >= 1, "DistributedSampler: micro_batch is {}; give 1 or more", *micro_batch);
    require(options.sharding == Sharding::split_batches,
            "DistributedSampler: micro_batch is {}, which cuts up a global batch; set sharding to "
            "Sharding::split_batches",
            *micro_batch);
  }
  require_lengths_for(options.lengths, options.size, "DistributedSampler");
  require(!options.lengths || options.micro_batch,
          "DistributedSampler: lengths are given, which sort a step into micro-batches; set micro_batch");
  if (const auto& max_ranks = options.max_ranks) {
    require(*max_ranks >= 1, "DistributedSampler: max_ranks is {}; give 1 or more", *max_ranks);
    require(options.micro_batch.has_value(),
            "DistributedSampler: max_ranks is {}, which shares out micro-batches; set micro_batch",
            *max_ranks);
  }
  return options;
}

LOCKSTEP_INLINE detail::Round DistributedSampler::round_of(std::int64_t batch_size, std::int64_t left) const {
  const auto round = detail::make_round("DistributedSampler", options_.layout, batch_size, options_.devices,
                                        options_.sharding == Sharding::split_batches);
  if (options_.micro_batch) {
    const auto size = tail() == detail::Tail::shorten && left > 0 ? std::min(round.size, left) : round.size;
    return {size, detail::replica_share({size, *options_.micro_batch}, options_.layout, options_.max_ranks)
                      .own_samples};
  }
  const auto replica = options_.layout.replica();
  return strided() ? detail::Round{options_.layout.replicas(), {replica, replica + 1}} : round;
}

LOCKSTEP_INLINE std::string DistributedSampler::describe_order() const {
  if (order_.is_drawn())
    return fmt::format("{} samples from {}, {}", options_.size, order_.describe_sampling(),
                       options_.shuffle ? fmt::format("with seed {}", options_.seed) : "in sequence");
  if (!options_.shuffle) return fmt::format("{} samples in sequence", options_.size);
  return fmt::format("{} samples in {} order with seed {}{}", options_.size,
                     options_.order == Order::keyed ? "keyed" : "pytorch", options_.seed,
                     order_.is_by_blocks()
                         ? " and shards: " + detail::describe_shards(*options_.shards, coarse_blocks_)
                         : "");
}

LOCKSTEP_INLINE std::string DistributedSampler::describe_round() const {
  return fmt::format("a step of {} among {}", round_.size, options_.layout.replicas());
}

LOCKSTEP_INLINE void DistributedSampler::seek(std::int64_t epoch, std::int64_t position, std::int64_t taken) {
  detail::require(epoch >= 0, "DistributedSampler: epoch is {}; give 0 or more", epoch);
  epoch_ = epoch;
  position_ = position;
  taken_ = taken;
}

LOCKSTEP_INLINE std::span<const std::int64_t> DistributedSampler::look_ahead() {
  const auto left = std::max<std::int64_t>(options_.size - position_, 0);
  const bool one_a_round = round_.share.size() == 1;
  const auto available =
      one_a_round ? round_.items_in(left, tail()) : round_.taken_share(left, tail()).size() - taken_;
  ahead_.resize(static_cast<std::size_t>(std::clamp<std::int64_t>(available, 0, 256)));
  order_.fill(epoch_, position_ + round_.share.begin + taken_, ahead_, one_a_round ? round_.size : 1);
  if (ahead_.empty()) set_epoch(epoch_ + 1);
  return ahead_;
}

}  // namespace lockstep
