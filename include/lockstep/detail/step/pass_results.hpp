#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/step/control_collective.hpp>
#include <lockstep/detail/step/control_message.hpp>
#include <lockstep/detail/step/gathered_rows.hpp>
#include <lockstep/run/step_totals.hpp>

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// The metrics and rows that this rank's micro-batches have added, until they are totalled.
class PassResults {
 public:
  // Some ranks may have buckets pending on the step channel.
  explicit PassResults(const Group& group) : group_(group), control_(group, ControlCollective::Via::host) {}

  bool has_metrics() const { return !metrics_.empty(); }
  bool has_rows() const { return !rows_.empty(); }

  void add(MetricTerm term) { metrics_.push_back(std::move(term)); }

  void gather(std::string_view name, std::int64_t micro_batch, const at::Tensor& rows) {
    require(rows.defined() && rows.dim() > 0,
            "gather: \"{}\" has no rows; give a tensor with one row a sample", name);
    rows_.push_back({std::string(name), micro_batch, rows.detach().clone()});
  }

  void begin_pass() { before_pass_ = {std::ssize(metrics_), std::ssize(rows_)}; }

  /// How far a pass had come when it was left depends on the layout.
  void drop_pass() {
    metrics_.erase(metrics_.begin() + before_pass_.first, metrics_.end());
    rows_.erase(rows_.begin() + before_pass_.second, rows_.end());
  }

  void clear() {
    metrics_.clear();
    rows_.clear();
  }

  std::vector<MetricTerm> take_metrics() { return std::exchange(metrics_, {}); }

  /// Collective.
  StepTotals total(std::int64_t step) {
    GatheredRows gathered;
    for (const auto& [name, micro_batch, rows] : std::exchange(rows_, {}))
      gathered.add(name, micro_batch, rows);
    control_.start({.step = step, .metrics = take_metrics()});
    StepTotals totals{.metrics = control_.finish().metrics, .rows = gathered.join(group_)};
    for (auto& [name, rows] : totals.rows) rows = rows.to(group_.device());
    return totals;
  }

 private:
  struct Rows {
    std::string name;
    std::int64_t micro_batch;
    at::Tensor values;
  };

  Group group_;
  ControlCollective control_;
  std::vector<MetricTerm> metrics_;
  std::vector<Rows> rows_;
  std::pair<std::ptrdiff_t, std::ptrdiff_t> before_pass_;  ///< How many there were of each.
};

}  // namespace lockstep::detail
