#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

/// True if `own` is rank 0's argument, perhaps with one of `numbers` where that has a 0.
inline bool is_same_but_for(std::string_view mains, std::string_view own,
                            const std::vector<std::string>& numbers) {
  while (!mains.empty()) {
    const auto number = std::ranges::find_if(
        numbers, [&](const std::string& each) { return mains[0] == '0' && own.starts_with(each); });
    if (number == numbers.end() && !own.starts_with(mains[0])) return false;
    own.remove_prefix(number == numbers.end() ? 1 : number->size());
    mains.remove_prefix(1);
  }
  return own.empty();
}

/// Collective. Ranks that are started by their variables alone belong to no named job, so one that an earlier
/// start has left waiting would join any.
inline void require_same_arguments(const Group& group, const std::vector<std::string>& arguments) {
  const auto mains = all_gather_encoded(group, group.is_main() ? arguments : std::vector<std::string>())[0];
  const std::vector numbers{std::to_string(group.rank()), std::to_string(group.local_rank()),
                            std::to_string(group.rank() / group.local_size())};
  const auto is_same = [&](const std::string& first, const std::string& own) {
    return first == own || is_same_but_for(first, own, numbers);
  };
  succeed_together(group, [&] {
    require<GroupError>(std::ranges::equal(mains, arguments, is_same),
                        "launch: rank {} has the arguments {}, but rank 0 has {}; end any process that an "
                        "earlier start has left, and give all ranks the same",
                        group.rank(), arguments, mains);
  });
}

}  // namespace lockstep::detail
