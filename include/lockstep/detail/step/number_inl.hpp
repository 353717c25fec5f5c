#pragma once

#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/train/number.hpp>

#include <ATen/core/Tensor.h>

namespace lockstep {

LOCKSTEP_INLINE Number::Number(const at::Tensor& tensor) {
  detail::require(tensor.defined() && tensor.numel() == 1,
                  "a loss, weight or metric has {} elements; reduce it to one with sum() or mean()",
                  tensor.defined() ? tensor.numel() : 0);
  if (tensor.is_cpu()) {
    value_ = tensor.item<double>();
  } else {
    on_device_ = tensor.detach().reshape({}).to(at::kDouble, false, true);
  }
}

}  // namespace lockstep
