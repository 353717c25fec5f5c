#pragma once

#include <lockstep/core/error.hpp>

#include <fmt/ranges.h>

#include <map>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// Named values, totalled over all ranks and equal on each.
class Metrics {
 public:
  using Values = std::map<std::string, double, std::less<>>;

  Metrics() = default;
  explicit Metrics(Values values) : values_(std::move(values)) {}

  bool contains(std::string_view name) const { return values_.contains(name); }
  double operator[](std::string_view name) const {
    if (const auto found = values_.find(name); found != values_.end()) return found->second;
    std::vector<std::string_view> names;
    for (const auto& entry : values_) names.push_back(entry.first);
    detail::fail("Metrics: nothing was added under \"{}\"; choose from {}", name, names);
  }

  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

 private:
  Values values_;
};

namespace detail {

inline std::string_view metric_name(std::string_view name) {
  require(!name.empty(), "a metric's name is empty; give it one");
  return name;
}

}  // namespace detail
}  // namespace lockstep
