#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/train/detail/control.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/empty.h>
#include <c10/core/ScalarType.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Named tensors from numbered batches, joined across ranks in the order of those numbers. They travel with
/// their names, types and shapes, because a rank with no batch knows none of these.
class GatheredRows {
 public:
  using ByName = std::map<std::string, at::Tensor, std::less<>>;

  void add(std::string_view name, std::int64_t batch, const at::Tensor& rows) {
    require(rows.defined() && rows.dim() > 0,
            "gather: \"{}\" has no rows; give a tensor with one row a sample", name);
    const auto values =
        rows.is_cpu() ? rows.detach().contiguous() : rows.detach().clone(at::MemoryFormat::Contiguous);
    auto& piece =
        pieces_.emplace_back(Piece{std::string(name), batch, values.scalar_type(), values.sizes().vec()});
    if (values.is_cpu()) {
      piece.bytes.assign(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
    } else if (values.numel() > 0) {
      waiting_.push_back(pieces_.size() - 1);
      on_device_.push_back(values.as_strided({values.numel()}, {1}).view(at::kByte));
      bytes_on_device_ += values.nbytes();
      if (bytes_on_device_ > most_on_device) fetch();
    }
  }

  /// Collective. The tensors are on the CPU.
  ByName join(const Group& group) {
    fetch();
    std::map<std::string, std::multimap<std::int64_t, at::Tensor>> pieces;
    for (const auto& of_rank : all_gather_encoded(group, pieces_)) {
      for (const auto& [name, batch, type, shape, bytes] : of_rank) {
        const auto& values = pieces[name].emplace(batch, at::empty(shape, type))->second;
        bytes.copy(static_cast<char*>(values.mutable_data_ptr()), values.nbytes());
      }
    }

    ByName joined;
    for (const auto& [name, by_batch] : pieces) {
      std::vector<at::Tensor> in_order;
      for (const auto& [batch, piece] : by_batch) {
        in_order.push_back(piece);
        if (piece.sizes().slice(1) == in_order[0].sizes().slice(1)) continue;
        fail("gather: \"{}\" has shape {} in one batch and {} in another; pad the rows to one shape", name,
             c10::str(in_order[0].sizes()), c10::str(piece.sizes()));
      }
      joined.emplace(name, at::cat(in_order));
    }
    return joined;
  }

 private:
  /// Rows stay on their device up to this many bytes, since each fetch makes the host wait.
  static constexpr std::size_t most_on_device = 64 << 20;

  struct Piece {
    std::string name{};
    std::int64_t batch = 0;
    at::ScalarType type{};
    std::vector<std::int64_t> shape{};
    std::string bytes{};

    void fields(auto&& field) {
      field("name", name);
      field("batch", batch);
      field("type", type);
      field("shape", shape);
      field("bytes", bytes);
    }
  };

  void fetch() {
    if (on_device_.empty()) return;
    const auto all = at::cat(on_device_).cpu();
    const auto* next = static_cast<const char*>(all.const_data_ptr());
    for (std::size_t index = 0; index < on_device_.size(); next += on_device_[index++].nbytes())
      pieces_[waiting_[index]].bytes.assign(next, on_device_[index].nbytes());
    on_device_.clear();
    waiting_.clear();
    bytes_on_device_ = 0;
  }

  std::vector<Piece> pieces_;
  std::vector<at::Tensor> on_device_;
  std::vector<std::size_t> waiting_;  ///< The piece that each of `on_device_` belongs to.
  std::size_t bytes_on_device_ = 0;
};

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

  /// Collective. `metrics` gets the sums and weights behind the result's.
  StepTotals total(std::int64_t step, MetricTotals& metrics) {
    GatheredRows gathered;
    for (const auto& [name, micro_batch, rows] : std::exchange(rows_, {}))
      gathered.add(name, micro_batch, rows);
    control_.start({.step = step, .metrics = take_metrics()});
    metrics = control_.finish().metrics;
    StepTotals totals{.metrics = metrics_of(metrics), .rows = gathered.join(group_)};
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
