#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/detail/base/checks.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/order/step_chains.hpp>
#include <lockstep/plan/remainder.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep::detail {

/// Positions are shared out in rounds, of which each replica takes one consecutive share.
struct Round {
  std::int64_t size = 1;
  Range share{0, 1};

  /// The part of the share that is taken when `left` positions remain.
  Range taken_share(std::int64_t left, Remainder remainder) const {
    if (left >= size || (left > 0 && remainder == Remainder::pad)) return share;
    if (left <= 0 || remainder == Remainder::drop) return {};
    return {std::min(share.begin, left), std::min(share.end, left)};
  }

  bool has_batch(std::int64_t left, Remainder remainder) const {
    return left >= size || (left > 0 && remainder == Remainder::pad) ||
           taken_share(left, remainder).size() > 0;
  }

  /// How many of those lie past the end.
  std::int64_t padding(std::int64_t left, Remainder remainder) const {
    const auto part = taken_share(left, remainder);
    return std::clamp<std::int64_t>(part.end - left, 0, part.size());
  }

  std::int64_t items_in(std::int64_t left, Remainder remainder) const {
    return left / size * share.size() + taken_share(left % size, remainder).size();
  }

  std::int64_t batches_in(std::int64_t left, Remainder remainder) const {
    return left / size + (has_batch(left % size, remainder) ? 1 : 0);
  }
};

/// Which of a step's `size` samples are in this replica's micro-batches.
inline Range samples_of_replica(std::int64_t size, std::int64_t micro_batch, const Layout& layout,
                                std::optional<int> max_ranks) {
  const auto share =
      StepChains(divide_up(size, micro_batch), max_ranks).share(layout.replica(), layout.replicas());
  return {std::min(share.begin * micro_batch, size), std::min(share.end * micro_batch, size)};
}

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

}  // namespace lockstep::detail
