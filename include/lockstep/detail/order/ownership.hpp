// Which rank owns which tensor, and in what rounds their data travel.
#pragma once

#include <lockstep/detail/base/range.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <numeric>
#include <vector>

namespace lockstep::detail {

/// An owner for each of `sizes`. Small ones stay with their neighbours; the largest are dealt first, each to
/// the rank with the least in `loads`.
inline std::vector<int> choose_owners(const std::vector<std::int64_t>& sizes,
                                      std::vector<std::int64_t>& loads) {
  struct Unit {
    std::size_t first;
    std::size_t count;
    std::int64_t size;
  };
  const auto total = std::accumulate(sizes.begin(), sizes.end(), std::int64_t{0});
  const auto small = std::min<std::int64_t>(total / (8 * std::ssize(loads)), 1 << 16);
  std::vector<Unit> units;
  for (std::size_t index = 0; index < sizes.size(); ++index) {
    if (units.empty() || units.back().size >= small) units.push_back({index, 0, 0});
    ++units.back().count;
    units.back().size += sizes[index];
  }
  std::ranges::stable_sort(units, std::greater(), &Unit::size);
  std::vector<int> owners(sizes.size());
  for (const auto& unit : units) {
    const auto least = std::ranges::min_element(loads);
    *least += unit.size;
    std::fill_n(&owners[unit.first], unit.count, static_cast<int>(least - loads.begin()));
  }
  return owners;
}

/// Some elements of one of a list of flat tensors.
struct Stretch {
  std::size_t item;
  Range range;
};

/// By rank.
using OwnedStretches = std::vector<std::vector<Stretch>>;

inline std::int64_t total_size(const std::vector<Stretch>& stretches) {
  return std::accumulate(stretches.begin(), stretches.end(), std::int64_t{0},
                         [](auto sum, const Stretch& each) { return sum + each.range.size(); });
}

/// Rounds that each take up to `length` elements from the front of every rank's stretches, so that all links
/// are in use at once. Large stretches go alone, since joining them would cost a copy.
inline std::vector<OwnedStretches> cut_into_rounds(const OwnedStretches& owned, std::int64_t length) {
  constexpr std::int64_t large = 1 << 18;
  std::vector<OwnedStretches> rounds;
  for (std::size_t rank = 0; rank < owned.size(); ++rank) {
    std::size_t next_round = 0;
    std::int64_t room = 0;
    for (auto [item, left] : owned[rank]) {
      while (left.size() > 0) {
        if (room == 0 || left.size() >= large) {
          if (next_round++ == rounds.size()) rounds.emplace_back(owned.size());
          room = length;
        }
        const auto taken = std::min(room, left.size());
        rounds[next_round - 1][rank].push_back({item, {left.begin, left.begin + taken}});
        left.begin += taken;
        room = taken >= large ? 0 : room - taken;
      }
    }
  }
  return rounds;
}

}  // namespace lockstep::detail
