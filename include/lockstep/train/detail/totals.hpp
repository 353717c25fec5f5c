#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cmath>
#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::detail {

/// How the terms of a loss or a metric combine.
enum class Aggregation {
  sum,            ///< The values are added.
  weighted_sum,   ///< Each value is a sum over its weight. The total is their mean.
  weighted_mean,  ///< Each value is a mean over its weight. The total is their mean.
};

/// One micro-batch's part of a loss or a metric.
struct Term {
  std::int64_t micro_batch;
  Aggregation aggregation;
  Number value;
  Number weight;
  std::int64_t used_set = 0;  ///< For a loss, its index in `used_sets`. Ignored if the weight is 0.
};

struct MetricTerm {
  std::string name;
  Term term;
};

struct Total {
  double sum = 0;
  double weight = 0;
  bool weighted = false;

  double value() const { return weighted ? sum / weight : sum; }

  void add(const Total& other) {
    if (std::isfinite(other.sum)) *this = {sum + other.sum, weight + other.weight, other.weighted};
  }

  void fields(auto&& field) {
    field("sum", sum);
    field("weight", weight);
    field("weighted", weighted);
  }
};

using MetricTotals = std::map<std::string, Total>;

inline void add_totals(MetricTotals& totals, const MetricTotals& more) {
  for (const auto& [name, total] : more)
    totals.try_emplace(name, Total{.weighted = total.weighted}).first->second.add(total);
}

inline Metrics metrics_of(const MetricTotals& totals) {
  Metrics::Values values;
  for (const auto& [name, total] : totals) values.emplace(name, total.value());
  return Metrics(std::move(values));
}

inline void require_weight(double weight) {
  require(weight >= 0 && std::isfinite(weight),
          "a weight is {}; give a count of samples or tokens, 0 or more", weight);
}

inline std::string metric_name(std::string_view name) {
  require(!name.empty(), "a metric's name is empty; give it one");
  return std::string(name);
}

/// Calls `add(name, value, weight)` for each element of a vector metric. A sum has no `weights`.
inline void for_each_element(std::string_view name, const at::Tensor& values, const at::Tensor& weights,
                             c10::function_ref<void(const std::string&, double, double)> add) {
  require(values.dim() == 1 && values.numel() > 0,
          "the vector metric \"{}\" has the shape {}; give one dimension, with flatten()", name,
          values.sizes().vec());
  require(!weights.defined() || weights.sizes() == values.sizes(),
          "the vector metric \"{}\" has {} elements and {} weights; give a weight for each", name,
          values.numel(), weights.numel());
  const auto on_host = [](const at::Tensor& tensor) {
    return tensor.detach().to(at::kCPU, at::kDouble).contiguous();
  };
  const auto own_values = on_host(values),
             own_weights = weights.defined() ? on_host(weights) : own_values.new_zeros(values.sizes());
  for (std::int64_t index = 0; index < values.numel(); ++index)
    add(element_name(metric_name(name), index), own_values.const_data_ptr<double>()[index],
        own_weights.const_data_ptr<double>()[index]);
}

}  // namespace lockstep::detail
