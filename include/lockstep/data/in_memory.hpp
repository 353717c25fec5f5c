#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/collate.hpp>
#include <lockstep/data/detail/data_digest.hpp>
#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

/// Selects rows as index_select does, but the rows of plain memory are copied directly.
inline at::Tensor gather_rows(const at::Tensor& tensor, std::span<const std::int64_t> indices) {
  const bool plain = tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous() &&
                     !tensor.is_quantized() && !tensor.is_conj() && !tensor.is_neg() && tensor.numel() > 0;
  if (!plain) return tensor.index_select(0, to_tensor(indices).to(tensor.device()));

  auto shape = tensor.sizes().vec();
  shape[0] = std::ssize(indices);
  auto rows = at::empty(shape, tensor.options());
  const auto bytes = tensor.nbytes() / static_cast<std::size_t>(tensor.size(0));
  const auto row = [&, data = static_cast<const char*>(tensor.const_data_ptr())](std::size_t i) {
    return data + static_cast<std::size_t>(indices[i]) * bytes;
  };
  auto* out = static_cast<char*>(rows.data_ptr());
  // The processor cannot foresee shuffled rows.
  constexpr std::size_t cache_line = 64;
  const auto ahead = std::min(bytes, 64 * cache_line);
  for (std::size_t i = 0; i < indices.size(); ++i) {
    for (std::size_t byte = 0; i + 2 < indices.size() && byte < ahead; byte += cache_line)
      __builtin_prefetch(row(i + 2) + byte, /*write=*/0, /*locality=*/2);
    std::memcpy(out + i * bytes, row(i), bytes);
  }
  return rows;
}

}  // namespace detail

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

  /// A digest of a few rows. A run compares them all.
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
  friend bool visit_rows(const InMemory& dataset, detail::Range rows,
                         c10::function_ref<void(const at::Tensor&)> visit) {
    auto tensors = dataset.tensors_;
    detail::for_each_tensor(tensors, [&](const at::Tensor& tensor) {
      visit(tensor.layout() == at::kStrided ? tensor.narrow(0, rows.begin, rows.size()) : tensor);
    });
    return true;
  }

  Tensors tensors_;
  std::int64_t size_ = 0;
};

}  // namespace lockstep
