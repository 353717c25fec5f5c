#pragma once

#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/loading/collation.hpp>
#include <lockstep/detail/loading/gather_rows.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>

namespace lockstep::detail {

LOCKSTEP_INLINE at::Tensor gather_rows(const at::Tensor& tensor, std::span<const std::int64_t> indices) {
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
  constexpr std::size_t cache_line = 64;
  const auto ahead = std::min(bytes, 64 * cache_line);
  for (std::size_t i = 0; i < indices.size(); ++i) {
    for (std::size_t byte = 0; i + 2 < indices.size() && byte < ahead; byte += cache_line) {
      __builtin_prefetch(row(i + 2) + byte, /*write=*/0, /*locality=*/2);
    }
    std::memcpy(out + i * bytes, row(i), bytes);
  }
  return rows;
}

}  // namespace lockstep::detail
