#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/plan/detail/block_order.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/permutation.hpp>
#include <lockstep/plan/sampling.hpp>
#include <lockstep/plan/shards.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <random>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <variant>
#include <vector>

namespace lockstep::detail {

inline constexpr std::int64_t max_pytorch_order_size = std::int64_t{1} << 32;

/// What `torch.randperm(size)` gives on a CPU generator with that seed.
inline std::vector<std::uint32_t> pytorch_order(std::int64_t size, std::uint64_t seed) {
  constexpr std::size_t first_size_with_wide_draws = 0xffffffff / 20;
  std::mt19937 draw(static_cast<std::uint32_t>(seed));
  const auto count = static_cast<std::size_t>(size);
  std::vector<std::uint32_t> order(count);
  for (std::size_t i = 0; i < count; ++i) order[i] = static_cast<std::uint32_t>(i);
  if (count < first_size_with_wide_draws) {
    for (std::size_t i = 0; i + 1 < count; ++i) std::swap(order[i], order[i + draw() % (count - i)]);
  } else {
    for (std::size_t i = 0; i < count; ++i) {
      const std::uint64_t high = draw();
      std::swap(order[i], order[(high << 32 | draw()) % (i + 1)]);
    }
  }
  return order;
}

struct OrderOptions {
  std::uint64_t seed = 0;
  bool shuffle = true;
  Order order = Order::keyed;
  Sampling sampling{};
  bool coarse_blocks = false;  ///< See `shuffle_of`.
};

/// Which index of a dataset comes at each offset of each epoch. `DistributedSampler`, `Loader` and `Run` all
/// read through this, so equal options give them equal orders. Stored runs depend on every detail.
class SampleOrder {
 public:
  /// The order of a whole dataset. `shards` is null if it has none; otherwise the keyed order goes by blocks.
  SampleOrder(std::int64_t size, const Shards* shards, const OrderOptions& options)
      : SampleOrder(
            shards != nullptr ? filled_shards(*shards) : std::vector{Range{0, size}},
            shards != nullptr ? std::optional(shuffle_of(*shards, options.coarse_blocks)) : std::nullopt,
            options) {}

  /// The order of some ranges of a dataset's indices, which are given in rising order.
  SampleOrder(std::vector<Range> ranges, std::optional<BlockShuffle> blocks, OrderOptions options)
      : ranges_(std::move(ranges)), blocks_(blocks), options_(std::move(options)) {
    for (const auto& range : ranges_) indices_.append(range);
  }

  std::int64_t size() const { return indices_.size(); }
  bool is_pytorch() const { return options_.shuffle && options_.order == Order::pytorch; }
  bool is_by_blocks() const {
    return options_.shuffle && options_.order == Order::keyed && blocks_ && !is_drawn();
  }
  /// True if the order is a mixture or has weights, and so takes no notice of epochs.
  bool is_drawn() const { return !std::holds_alternative<std::monostate>(options_.sampling); }

  /// Describes the mixture or the weights of an order that is drawn.
  std::string describe_sampling() const {
    const auto* mixture = std::get_if<Mixture>(&options_.sampling);
    return mixture != nullptr ? mixture->describe() : std::get<SampleWeights>(options_.sampling).describe();
  }

  /// out[i] is the index at `offset + i * stride`. Offsets past the end wrap round to the same epoch's start.
  void fill(std::int64_t epoch, std::int64_t offset, std::span<std::int64_t> out, std::int64_t stride = 1) {
    if (is_drawn()) return draw(epoch, offset, out, stride);
    if (!out.empty() && epoch != epoch_) shuffle(epoch);
    while (!out.empty()) {
      offset %= size();
      const auto count = std::min<std::int64_t>(std::ssize(out), divide_up(size() - offset, stride));
      fill_within_epoch(offset, out.first(static_cast<std::size_t>(count)), stride);
      out = out.subspan(static_cast<std::size_t>(count));
      offset += count * stride;
    }
  }

 private:
  using Table = std::vector<std::uint32_t>;

  void draw(std::int64_t epoch, std::int64_t offset, std::span<std::int64_t> out, std::int64_t stride) const {
    const auto* mixture = std::get_if<Mixture>(&options_.sampling);
    for (auto& index : out) {
      const auto position = add_product(std::exchange(offset, offset + stride) % size(), epoch, size());
      index = mixture != nullptr ? mixture->at(position, options_.seed, options_.shuffle)
                                 : std::get<SampleWeights>(options_.sampling).at(position, options_.seed);
    }
  }

  void shuffle(std::int64_t epoch) {
    const auto key = derive_seed(options_.seed, Purpose::shuffle, epoch);
    epoch_.reset();
    shuffled_ = std::monostate();  // Frees the last epoch's table before the next is made.
    if (is_pytorch()) {
      shuffled_ = pytorch_order(size(), options_.seed + static_cast<std::uint64_t>(epoch));
    } else if (is_by_blocks()) {
      shuffled_ = BlockOrder(ranges_, *blocks_, key);
    } else if (options_.shuffle) {
      shuffled_ = Permutation(size(), key);
    }
    epoch_ = epoch;
  }

  void fill_within_epoch(std::int64_t offset, std::span<std::int64_t> out, std::int64_t stride) {
    if (auto* blocks = std::get_if<BlockOrder>(&shuffled_)) return blocks->fill(offset, out, stride);
    if (const auto* permutation = std::get_if<Permutation>(&shuffled_)) {
      permutation->fill(offset, out, stride);
    } else {
      const auto* table = std::get_if<Table>(&shuffled_);
      for (auto& index : out) {
        index = table != nullptr ? (*table)[static_cast<std::size_t>(offset)] : offset;
        offset += stride;
      }
    }
    const bool has_gaps = ranges_.back().end > size();
    if (!has_gaps) return;
    for (auto& index : out) index = indices_.at(index);
  }

  std::vector<Range> ranges_;
  RangeChain indices_;
  std::optional<BlockShuffle> blocks_;
  OrderOptions options_;
  std::optional<std::int64_t> epoch_;  ///< The epoch that `shuffled_` is for.
  std::variant<std::monostate, Permutation, BlockOrder, Table> shuffled_;
};

inline void require_order_fits(std::string_view who, std::int64_t size, const OrderOptions& options) {
  require(!options.shuffle || options.order == Order::keyed || size <= max_pytorch_order_size,
          "{}: Order::pytorch stores at most 2^32 indices, not {}; use Order::keyed", who, size);
  const auto* mixture = std::get_if<Mixture>(&options.sampling);
  const auto* weights = std::get_if<SampleWeights>(&options.sampling);
  if (mixture == nullptr && weights == nullptr) return;
  const auto covered = mixture != nullptr ? mixture->size() : weights->size();
  require(covered == size, "{}: sampling is for {} samples, but the dataset has {}; make them agree", who,
          covered, size);
  require(options.order == Order::keyed,
          "{}: sampling is set, so Order::pytorch cannot be followed; use Order::keyed", who);
  require(options.shuffle || weights == nullptr, "{}: shuffle is off, but weights draw at random; turn it on",
          who);
}

}  // namespace lockstep::detail
