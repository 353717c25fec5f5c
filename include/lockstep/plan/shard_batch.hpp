#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/core/layout.hpp>

#include <algorithm>
#include <cstdint>
#include <span>
#include <string_view>
#include <vector>

namespace lockstep {

/// What happens to the samples at an epoch's end that do not go round all replicas.
enum class Remainder {
  pad,     ///< The epoch's first samples are repeated to fill the gap.
  drop,    ///< They are left out.
  uneven,  ///< Some replicas get fewer. For evaluation.
};

/// One replica's part of a step.
template <class Item>
struct ShardBatch {
  std::vector<Item> items{};
  std::int64_t padding = 0;  ///< The last so many items are repeats. Leave them out of metrics.
  std::int64_t first_position = 0;
  std::int64_t stride = 1;
  int devices = 1;

  /// Where an item stands in the global order, the same on any layout. A key for `seed_worker`.
  std::int64_t position(std::size_t item) const {
    return static_cast<std::int64_t>(static_cast<std::uint64_t>(first_position) +
                                     item * static_cast<std::uint64_t>(stride));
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

/// Positions are dealt in rounds, of which each replica takes one consecutive share.
struct Round {
  std::int64_t size = 1;
  Range share{0, 1};

  /// The part of the share that is dealt when `left` positions remain.
  Range dealt(std::int64_t left, Remainder remainder) const {
    if (left >= size || (left > 0 && remainder == Remainder::pad)) return share;
    if (left <= 0 || remainder == Remainder::drop) return {};
    return {std::min(share.begin, left), std::min(share.end, left)};
  }

  bool has_batch(std::int64_t left, Remainder remainder) const {
    return left >= size || (left > 0 && remainder == Remainder::pad) || dealt(left, remainder).size() > 0;
  }

  /// How many of those lie past the end.
  std::int64_t padding(std::int64_t left, Remainder remainder) const {
    const auto part = dealt(left, remainder);
    return std::clamp<std::int64_t>(part.end - left, 0, part.size());
  }

  std::int64_t items_in(std::int64_t left, Remainder remainder) const {
    return left / size * share.size() + dealt(left % size, remainder).size();
  }

  std::int64_t batches_in(std::int64_t left, Remainder remainder) const {
    return left / size + (has_batch(left % size, remainder) ? 1 : 0);
  }
};

/// `batch_size` is for one device, or for all replicas together if `split`.
inline Round make_round(std::string_view who, const Layout& layout, std::int64_t batch_size, int devices,
                        bool split) {
  constexpr auto largest = std::int64_t{1} << 40;
  validate(layout, who);
  require(devices >= 1, "{}: devices is {}; give 1 or more", who, devices);
  const auto copies = split ? 1 : std::int64_t{layout.replicas()} * devices;
  require(batch_size >= 1 && batch_size <= largest / copies, "{}: batch_size is {}; give 1 to {}", who,
          batch_size, largest / copies);
  return {batch_size * copies, share_of(batch_size * copies, layout.replica(), layout.replicas())};
}

}  // namespace detail
}  // namespace lockstep
