#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/reduce.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <map>
#include <sstream>
#include <string>
#include <vector>

namespace lockstep::detail {

/// Collective. Unless all ranks give the same names and values in the same order, throws on all of them.
inline void require_agreement(const Group& group, const NamedTexts& named_values) {
  std::string mine;
  for (const auto& [name, value] : named_values)
    mine.append(name).append(1, '\0').append(value).append(1, '\0');
  if (group.all_reduce(group.broadcast(mine) == mine, Reduce::min)) return;

  std::vector<std::string> names;
  std::map<std::string, std::vector<std::string>> values;
  const auto texts = group.all_gather(mine);
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    std::istringstream text(texts[rank]);
    for (std::string name, value; std::getline(text, name, '\0') && std::getline(text, value, '\0');) {
      const auto [entry, is_new] = values.try_emplace(name, texts.size(), "(absent)");
      if (is_new) names.push_back(name);
      entry->second[rank] = value.empty() ? "(empty)" : value;
    }
  }
  std::string differences;
  int shown = 0;
  for (const auto& name : names) {
    const auto& by_rank = values[name];
    const bool differs = std::count(by_rank.begin(), by_rank.end(), by_rank[0]) != group.size();
    if (differs && shown++ < 5) differences += fmt::format("\n{} differs:{}", name, list_by_rank(by_rank));
  }
  fail<GroupError>("Group: the ranks disagree; start all of them with the same program, options and data{}",
                   differences.empty() ? "\nthey list the same things in different orders" : differences);
}

}  // namespace lockstep::detail
