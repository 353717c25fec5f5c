// Opt-in: not part of lockstep.hpp.
#pragma once

#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/in_memory.hpp>
#include <lockstep/data/padding.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/scalar_tensor.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <map>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// The samples that `lockstep_export.save_rows` wrote. Rows of unequal length are padded on the right, to the
/// longest of each batch. Such a column NAME holds its rows end to end, beside NAME.lengths and NAME.padding.
class PaddedRows {
 public:
  explicit PaddedRows(NamedTensors tensors) : uneven_(take_uneven(tensors)), rows_(std::move(tensors)) {}

  std::int64_t size() const { return rows_.size(); }

  NamedTensors get_batch(std::span<const std::int64_t> indices) const {
    auto batch = rows_.get_batch(indices);
    for (const auto& [name, column] : uneven_) {
      std::vector<at::Tensor> rows;
      for (const auto index : indices) rows.push_back(column.row(index));
      // A graph seldom takes a length of 1.
      const bool is_short = std::ranges::all_of(rows, [](const at::Tensor& row) { return row.size(0) == 1; });
      batch[name] = pad_sequences(rows, {.value = column.padding, .multiple_of = is_short ? 2 : 1}).values;
    }
    return batch;
  }

  /// For the loader's option: each sample's lengths, added up. Empty if no rows differ in length.
  std::vector<std::int64_t> lengths() const {
    std::vector<std::int64_t> sums(uneven_.empty() ? 0 : static_cast<std::size_t>(size()));
    for (const auto& [name, column] : uneven_) {
      for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += column.starts[i + 1] - column.starts[i];
    }
    return sums;
  }

  /// A digest of a few rows, or of their lengths. A run compares all the values.
  std::string digest() const { return rows_.digest(); }

 private:
  struct Column {
    at::Tensor values;
    std::vector<std::int64_t> starts;  ///< Of each row, and then the end.
    c10::Scalar padding;

    at::Tensor row(std::int64_t index) const {
      const auto place = static_cast<std::size_t>(index);
      return values.slice(0, starts[place], starts[place + 1]);
    }
  };

  /// Leaves each such column's lengths under its name.
  static std::map<std::string, Column> take_uneven(NamedTensors& tensors) {
    std::map<std::string, Column> columns;
    for (auto& [name, values] : tensors) {
      const auto lengths = tensors.extract(name + ".lengths");
      if (!lengths) continue;
      const auto padding = tensors.extract(name + ".padding");
      const auto& counts = lengths.mapped();
      detail::require(padding && padding.mapped().numel() == 1 && counts.dim() == 1 && values.dim() >= 1 &&
                          counts.scalar_type() == at::kLong,
                      "PaddedRows: {0} needs int64 {0}.lengths and one number in {0}.padding; write the file "
                      "with lockstep_export.save_rows",
                      name);
      Column column{values, {0}, padding.mapped().item()};
      const auto plain = counts.cpu().contiguous();
      for (const auto length : std::span(plain.const_data_ptr<std::int64_t>(), plain.numel())) {
        if (length < 0 || length > values.size(0) - column.starts.back()) break;
        column.starts.push_back(column.starts.back() + length);
      }
      detail::require(std::ssize(column.starts) > counts.numel() && column.starts.back() == values.size(0),
                      "PaddedRows: {0}.lengths do not add up to the {1} values of {0}; write the file again",
                      name, values.size(0));
      columns.emplace(name, std::move(column));
      values = counts;
    }
    return columns;
  }

  friend bool visit_rows(const PaddedRows& dataset, detail::Range rows,
                         c10::function_ref<void(const at::Tensor&)> visit) {
    for (const auto& [name, column] : dataset.uneven_) {
      visit(column.values.slice(0, column.starts[static_cast<std::size_t>(rows.begin)],
                                column.starts[static_cast<std::size_t>(rows.end)]));
      visit(at::scalar_tensor(column.padding, column.values.options()));
    }
    return visit_rows(dataset.rows_, rows, visit);
  }

  std::map<std::string, Column> uneven_;
  InMemory<NamedTensors> rows_;
};

}  // namespace lockstep
