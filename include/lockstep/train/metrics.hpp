#pragma once

#include <lockstep/core/error.hpp>

#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep {

/// Named values, totalled over all ranks and equal on each.
class Metrics {
 public:
  using Values = std::map<std::string, double, std::less<>>;

  Metrics() = default;
  explicit Metrics(Values values) : values_(std::move(values)) {}

  bool contains(std::string_view name) const { return values_.contains(name); }
  double operator[](std::string_view name) const;

  auto begin() const { return values_.begin(); }
  auto end() const { return values_.end(); }

 private:
  Values values_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/metrics_inl.hpp>
#endif
