#pragma once

#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/train/metrics.hpp>

#include <fmt/ranges.h>

#include <string_view>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE double Metrics::operator[](std::string_view name) const {
  if (const auto found = values_.find(name); found != values_.end()) return found->second;
  std::vector<std::string_view> names;
  for (const auto& entry : values_) names.push_back(entry.first);
  detail::fail("Metrics: nothing was added under \"{}\"; choose from {}", name, names);
}

}  // namespace lockstep
