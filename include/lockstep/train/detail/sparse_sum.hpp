#pragma once

#include <lockstep/comm/group.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_sparse_coo_tensor_unsafe.h>
#include <ATen/ops/cat.h>

#include <utility>
#include <vector>

namespace lockstep::detail {

/// The summed gradient of a sparse embedding, at the cost of the rows that a step uses. All ranks join the
/// micro-batches' rows in one order, so the bits are the same on any layout.
class SparseSum {
 public:
  explicit SparseSum(at::Tensor table) : table_(std::move(table)) { replace({}); }

  const at::Tensor& sum() const { return sum_; }

  void clear() {
    indices_ = {table_.new_empty({0}, at::kLong)};
    rows_ = {table_.new_empty({0, table_.size(1)})};
  }

  /// Adds nothing if `zero_weight`, a boolean on the device, holds.
  void add(const at::Tensor& gradient, const at::Tensor& zero_weight = {}) {
    if (!gradient.defined()) return;
    const auto sparse = gradient.is_sparse() ? gradient : gradient.to_sparse(1);
    indices_.push_back(sparse._indices()[0]);
    rows_.push_back(zero_weight.defined() ? sparse._values().masked_fill(zero_weight, 0) : sparse._values());
  }

  /// Collective.
  void exchange(const Group& group) {
    total(group.all_gather(at::cat(indices_)), group.all_gather(at::cat(rows_)));
  }

  void replace(const at::Tensor& gradient) {
    clear();
    add(gradient);
    total(at::cat(indices_), at::cat(rows_));
  }

  at::Tensor squared_norm() const { return sum_._values().to(at::kDouble).square().sum(); }
  void scale(double factor) const { sum_._values().mul_(factor); }

 private:
  void total(const at::Tensor& indices, const at::Tensor& rows) {
    sum_ = at::_sparse_coo_tensor_unsafe(indices.unsqueeze(0), rows, table_.sizes(),
                                         rows.options().layout(at::kSparse))
               .coalesce();
  }

  at::Tensor table_;
  std::vector<at::Tensor> indices_;
  std::vector<at::Tensor> rows_;
  at::Tensor sum_;
};

}  // namespace lockstep::detail
