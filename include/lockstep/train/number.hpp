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

  Number(const at::Tensor& tensor);

  /// Defined when the value is on a GPU; `value()` is then 0.
  const at::Tensor& on_device() const { return on_device_; }
  double value() const { return value_; }

 private:
  double value_ = 0;
  at::Tensor on_device_;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/number_inl.hpp>
#endif
