#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>

#include <cstddef>
#include <cstdint>
#include <iterator>
#include <optional>
#include <span>
#include <vector>

namespace lockstep {

/// How an epoch is shuffled.
enum class Order {
  keyed,    ///< Computed from the position, with no table. A dataset of many files is shuffled in blocks.
  pytorch,  ///< Python's `DistributedSampler`, index for index. Holds 4 bytes a sample on every rank.
};

/// What happens to the samples at an epoch's end that do not go round all replicas.
enum class Remainder {
  pad,     ///< The epoch's first samples are repeated to fill the gap.
  drop,    ///< The samples are left out.
  uneven,  ///< Some replicas get fewer, or an empty batch.
};

/// One replica's part of a step.
template <class Item>
struct ShardBatch {
  std::vector<Item> items{};
  std::int64_t padding = 0;  ///< The last so many items are repeats. Leave them out of metrics.
  std::int64_t first_position = 0;
  std::int64_t stride = 1;
  int devices = 1;
  std::vector<std::int64_t> offsets{};  ///< Of each item from the first position, if the step was sorted.

  /// Where an item stands in the global order, the same on any layout. A key for `seed_worker`.
  std::int64_t position(std::size_t item) const {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(first_position) +
                                     (offsets.empty() ? item * static_cast<std::uint64_t>(stride)
                                                      : static_cast<std::uint64_t>(offsets[item])));
  }

  /// The items for one of this process's devices.
  std::span<Item> for_device(int device) {
    detail::require(device >= 0 && device < devices, "ShardBatch: device is {}; give 0 to {}", device,
                    devices - 1);
    const auto part = detail::share_of(std::ssize(items), device, devices);
    return std::span(items).subspan(static_cast<std::size_t>(part.begin),
                                    static_cast<std::size_t>(part.size()));
  }
};

namespace detail {

template <class S>
concept NextSource = requires(S& source) {
  static_cast<bool>(source.next());
  *source.next();
};

template <class S>
concept RangeSource = requires(S& source) {
  { std::ranges::begin(source) } -> std::input_iterator;
  std::ranges::end(source);
};

template <class S>
std::optional<std::int64_t> source_size(S& source) {
  if constexpr (requires { source.size().has_value(); }) {
    if (const auto size = source.size()) return static_cast<std::int64_t>(*size);
  } else if constexpr (requires { std::ranges::size(source); }) {
    return static_cast<std::int64_t>(std::ranges::size(source));
  }
  return std::nullopt;
}

template <class S>
bool source_is_sharded(const S& source) {
  if constexpr (requires { source.sharded(); }) return source.sharded();
  return false;
}

}  // namespace detail

/// A sequence of items: a range, or an object whose `next()` returns a `std::optional`. It may also have
/// - `size()`: how many items an epoch has, as a number or an optional one;
/// - `skip(count)`, beside `next()`: passes over items without making them and returns how many there were;
/// - `reset()` or `set_epoch(epoch)`: goes back to the first item;
/// - `sharded()`: true if it holds only this replica's items.
template <class S>
concept StreamSource = detail::NextSource<S> || detail::RangeSource<S>;

}  // namespace lockstep
