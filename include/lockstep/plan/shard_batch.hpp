#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/plan/remainder.hpp>

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace lockstep {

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

}  // namespace lockstep
