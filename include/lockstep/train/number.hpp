#pragma once

#include <lockstep/core/error.hpp>

#include <ATen/core/Tensor.h>

#include <type_traits>

namespace lockstep {

/// A plain number or a tensor of one element. One on a GPU stays there, so the host does not wait for it.
class Number {
 public:
  template <class T>
    requires std::is_arithmetic_v<T>
  Number(T value) : value_(static_cast<double>(value)) {}

  Number(const at::Tensor& tensor) {
    detail::require(tensor.defined() && tensor.numel() == 1,
                    "a loss, weight or metric has {} elements; reduce it to one with sum() or mean()",
                    tensor.defined() ? tensor.numel() : 0);
    if (tensor.is_cpu()) {
      value_ = tensor.item<double>();
    } else {
      on_device_ = tensor.detach().reshape({}).to(at::kDouble, false, true);
    }
  }

  /// Defined when the value is on a GPU; `value()` is then 0.
  const at::Tensor& on_device() const { return on_device_; }
  double value() const { return value_; }

 private:
  double value_ = 0;
  at::Tensor on_device_;
};

}  // namespace lockstep
