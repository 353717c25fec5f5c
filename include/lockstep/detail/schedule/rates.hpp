#pragma once

#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <string>
#include <vector>

namespace lockstep::detail {

/// One number for a single parameter group, else a list.
inline std::string rates_text(const std::vector<double>& rates) {
  return rates.size() == 1 ? fmt::to_string(rates[0]) : fmt::format("[{}]", fmt::join(rates, ", "));
}

inline bool all_zero(const std::vector<double>& rates) {
  return std::ranges::all_of(rates, [](double rate) { return rate == 0; });
}

}  // namespace lockstep::detail
