#pragma once

#include <lockstep/data/collate.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/loading/data_digest.hpp>
#include <lockstep/detail/loading/gather_rows.hpp>
#include <lockstep/detail/loading/tensor_visitor.hpp>

#include <ATen/core/Tensor.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// The rows of a tensor, or of the tensors in a pair, tuple, map, Example or struct with fields().
/// A batch has the same form: `InMemory dataset(std::pair(images, labels));` gives pairs.
template <class Tensors>
class InMemory {
 public:
  explicit InMemory(Tensors tensors) : tensors_(std::move(tensors)) {
    std::optional<std::int64_t> rows;
    detail::for_each_tensor(tensors_, [&](const at::Tensor& tensor) {
      detail::require(tensor.dim() >= 1,
                      "InMemory: a tensor has no dimensions; give one row for each sample");
      if (!rows) rows = tensor.size(0);
      detail::require(tensor.size(0) == *rows,
                      "InMemory: tensors have {} and {} rows; give all the same number", *rows,
                      tensor.size(0));
    });
    size_ = rows.value_or(0);
  }

  std::int64_t size() const { return size_; }

  Tensors get_batch(std::span<const std::int64_t> indices) const {
    for (const auto index : indices) {
      detail::require(index >= 0 && index < size_, "InMemory: index is {}; give 0 to {}", index, size_ - 1);
    }
    auto batch = tensors_;
    detail::for_each_tensor(batch,
                            [&](at::Tensor& tensor) { tensor = detail::gather_rows(tensor, indices); });
    return batch;
  }

  /// Of a few rows. A run warns if it resumes with another.
  std::string digest() const {
    constexpr std::int64_t most = 16;
    std::vector<std::int64_t> rows(static_cast<std::size_t>(std::min(size_, most)));
    for (std::int64_t i = 1; i < std::ssize(rows); ++i)
      rows[static_cast<std::size_t>(i)] = (size_ - 1) * i / (std::ssize(rows) - 1);
    detail::DataDigest digest;
    auto batch = get_batch(rows);
    detail::for_each_tensor(batch, [&](const at::Tensor& tensor) {
      const auto values = tensor.detach().to_dense().cpu().contiguous();
      digest.add(values.const_data_ptr(), values.nbytes());
    });
    return digest.text();
  }

 private:
  Tensors tensors_;
  std::int64_t size_ = 0;
};

}  // namespace lockstep
