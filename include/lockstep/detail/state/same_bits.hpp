#pragma once

#include <ATen/core/Tensor.h>

#include <cstring>

namespace lockstep::detail {

/// Of two tensors on one device, for which it waits. Unlike `equal`, it takes a NaN for itself.
inline bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() != b.dtype() || a.numel() != b.numel()) return false;
  if (a.numel() == 0) return true;
  if (a.is_cpu() && a.is_contiguous() && b.is_contiguous())
    return std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
  const auto bytes = [](const at::Tensor& tensor) {
    return tensor.detach().contiguous().view(-1).view(at::kByte);
  };
  return bytes(a).equal(bytes(b));
}

}  // namespace lockstep::detail
