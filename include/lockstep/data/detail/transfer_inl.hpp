#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/detail/transfer.hpp>
#include <lockstep/model/detail/device.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>

namespace lockstep::detail {

LOCKSTEP_INLINE Transfer::Transfer(c10::Device device, bool workers) : device_(device), workers_(workers) {
  if (!device.is_cpu()) stream_ = copy_stream(device);
}

LOCKSTEP_INLINE void Transfer::follow_current_stream() const {
  if (stream_) order_streams(current_stream(), *stream_);
}

LOCKSTEP_INLINE void Transfer::lead_current_stream() const noexcept {
  if (stream_) ignoring_device_errors([&] { order_streams(*stream_, current_stream()); });
}

LOCKSTEP_INLINE void Transfer::bind_worker() const { bind_thread_to(device_); }

LOCKSTEP_INLINE c10::Stream Transfer::current_stream() const { return detail::current_stream(device_); }

LOCKSTEP_INLINE void Transfer::keep_for_current_stream(const at::Tensor& tensor) const {
  if (tensor.layout() == at::kStrided) return tensor.record_stream(current_stream());
  // Only dense tensors have record_stream.
  if (tensor.is_sparse()) {
    for (const auto& part : {tensor._indices(), tensor._values()}) keep_for_current_stream(part);
  } else if (tensor.layout() == at::kSparseCsr || tensor.layout() == at::kSparseBsr) {
    for (const auto& part : {tensor.crow_indices(), tensor.col_indices(), tensor.values()})
      keep_for_current_stream(part);
  } else {
    for (const auto& part : {tensor.ccol_indices(), tensor.row_indices(), tensor.values()})
      keep_for_current_stream(part);
  }
}

}  // namespace lockstep::detail
