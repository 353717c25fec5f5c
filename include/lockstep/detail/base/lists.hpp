#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <cstddef>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// "rank 2" or "ranks 0, 1, 3", cut short in a large job.
inline std::string describe_ranks(const std::vector<int>& ranks) {
  const auto shown = std::min<std::ptrdiff_t>(std::ssize(ranks), 16);
  return fmt::format("rank{} {}{}", ranks.size() == 1 ? "" : "s",
                     fmt::join(ranks.begin(), ranks.begin() + shown, ", "),
                     shown < std::ssize(ranks) ? fmt::format(" and {} more", std::ssize(ranks) - shown) : "");
}

/// An indented line for each distinct text, with the ranks that have it. Empty texts are left out.
inline std::string list_by_rank(const std::vector<std::string>& texts) {
  std::vector<std::pair<std::string_view, std::vector<int>>> kinds;
  for (std::size_t rank = 0; rank < texts.size(); ++rank) {
    if (texts[rank].empty()) continue;
    auto kind =
        std::find_if(kinds.begin(), kinds.end(), [&](const auto& seen) { return seen.first == texts[rank]; });
    if (kind == kinds.end()) kind = kinds.insert(kind, {texts[rank], {}});
    kind->second.push_back(static_cast<int>(rank));
  }
  std::string lines;
  for (const auto& [text, ranks] : kinds) lines += fmt::format("\n  {}: {}", describe_ranks(ranks), text);
  return lines;
}

/// The first few texts, for a message.
inline std::string first_few(const std::vector<std::string>& texts, std::string_view separator = ", ") {
  constexpr std::ptrdiff_t shown = 8;
  const auto more = std::ssize(texts) - shown;
  if (more <= 0) return fmt::format("{}", fmt::join(texts, separator));
  return fmt::format("{} and {} more", fmt::join(texts.begin(), texts.begin() + shown, separator), more);
}

}  // namespace lockstep::detail
