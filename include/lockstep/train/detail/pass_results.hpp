#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/train/detail/control.hpp>
#include <lockstep/train/detail/control_message.hpp>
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
    header_.insert(header_.end(),
                   {batch, std::ssize(name), static_cast<std::int64_t>(values.scalar_type()), values.dim()});
    header_.insert(header_.end(), values.sizes().begin(), values.sizes().end());
    bytes_.append(name);
    if (values.is_cpu()) {
      bytes_.append(static_cast<const char*>(values.const_data_ptr()), values.nbytes());
    } else if (values.numel() > 0) {
      offsets_.push_back(bytes_.size());
      on_device_.push_back(values.as_strided({values.numel()}, {1}).view(at::kByte));
      bytes_.resize(bytes_.size() + values.nbytes());
      if (bytes_.size() - offsets_[0] > most_on_device) fetch();
    }
  }

  /// Collective. The tensors are on the CPU.
  ByName join(const Group& group) {
    fetch();
    const auto headers = group.all_gather(header_);
    const auto bytes = group.all_gather(bytes_);
    std::map<std::string, std::multimap<std::int64_t, at::Tensor>> pieces;
    for (int rank = 0; rank < group.size(); ++rank) {
      const char* next_byte = bytes[rank].data();
      for (const auto* field = headers[rank].data(); field != headers[rank].data() + headers[rank].size();) {
        const auto batch = *field++;
        const std::string name(next_byte, *field++);
        const auto type = static_cast<at::ScalarType>(*field++);
        const auto dimensions = *field++;
        const auto piece = at::empty(at::IntArrayRef(field, dimensions), type);
        if (piece.numel() > 0) std::memcpy(piece.mutable_data_ptr(), next_byte + name.size(), piece.nbytes());
        pieces[name].emplace(batch, piece);
        field += dimensions;
        next_byte += name.size() + piece.nbytes();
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

  void fetch() {
    if (on_device_.empty()) return;
    const auto all = at::cat(on_device_).cpu();
    const auto* next = static_cast<const char*>(all.const_data_ptr());
    for (std::size_t index = 0; index < on_device_.size(); next += on_device_[index++].nbytes())
      std::memcpy(bytes_.data() + offsets_[index], next, on_device_[index].nbytes());
    on_device_.clear();
    offsets_.clear();
  }

  std::vector<std::int64_t> header_;
  std::string bytes_;
  std::vector<at::Tensor> on_device_;
  std::vector<std::size_t> offsets_;  ///< Of the room that `bytes_` has for them.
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
