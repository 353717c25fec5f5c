#pragma once

#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/gradients/gradient_stack.hpp>
#include <lockstep/detail/order/ownership.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

namespace lockstep::detail {

/// Which ranks need which of an arena's chunks when the optimizer is sharded. They get whole chunks, so that
/// the norm has the bits that it has otherwise.
struct OwnedChunks {
  OwnedStretches alone;         ///< Those that one rank needs.
  OwnedStretches shared;        ///< Those with parameters of several.
  std::vector<int> counted_by;  ///< For each chunk, the one rank that gives its norm.

  OwnedChunks(const GradientStack& stack, std::size_t arena, const std::vector<int>& owners, int ranks)
      : alone(ranks), shared(ranks) {
    constexpr auto chunk = GradientStack::norm_chunk;
    std::vector<int> needing;
    const auto close_chunk = [&] {
      const auto begin = std::ssize(counted_by) * chunk;
      for (const int rank : needing) {
        auto& stretches = (needing.size() == 1 ? alone : shared)[rank];
        if (stretches.empty() || stretches.back().range.end != begin)
          stretches.push_back({arena, {begin, begin}});
        stretches.back().range.end += chunk;
      }
      counted_by.push_back(needing.front());
      needing.clear();
    };
    for (std::size_t index = 0; index < owners.size(); ++index) {
      const auto& [slot_arena, range] = stack.slots()[index];
      if (slot_arena != arena || range.size() == 0) continue;
      for (auto number = range.begin / chunk; number * chunk < range.end; ++number) {
        if (number > std::ssize(counted_by)) close_chunk();
        if (std::ranges::count(needing, owners[index]) == 0) needing.push_back(owners[index]);
      }
    }
    if (!needing.empty()) close_chunk();
  }
};

}  // namespace lockstep::detail
