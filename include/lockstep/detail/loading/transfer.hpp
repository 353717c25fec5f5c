#pragma once

#include <lockstep/detail/loading/tensor_visitor.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <optional>
#include <utility>

namespace lockstep::detail {

template <class Batch>
struct InTransit {
  Batch batch;
  std::optional<c10::Event> copied{};
};

/// Moves batches to the device through pinned memory, on a stream of its own, so that the copy overlaps
/// the loop's kernels and the host never waits for it.
class Transfer {
 public:
  explicit Transfer(c10::Device device);

  /// On any thread. `load` runs under the copy stream too, so a dataset may keep its tensors on the device.
  template <class Load>
  auto send(const Load& load) const {
    const c10::OptionalStreamGuard guard(stream_);
    InTransit<decltype(load())> sent{load()};
    for_each_tensor(sent.batch, [&](at::Tensor& tensor) {
      if (tensor.device() == device_) return;
      const bool pin = tensor.is_cpu() && tensor.layout() == at::kStrided;
      tensor = (pin ? tensor.contiguous(tensor.suggest_memory_format()).pin_memory() : tensor)
                   .to(device_, /*non_blocking=*/pin);
    });
    if (stream_) sent.copied.emplace(device_.type()).record(*stream_);
    return sent;
  }

  /// On the loop's thread, before loading starts: what its stream has written so far may be read by loads.
  void follow_current_stream() const;

  /// On the loop's thread. Its stream waits for the copy, and the memory is not reused while it is at work.
  template <class Batch>
  Batch receive(InTransit<Batch> sent) const {
    if (sent.copied) {
      const auto stream = current_stream();
      sent.copied->block(stream);
      for_each_tensor(sent.batch, [&](at::Tensor& tensor) { tensor.record_stream(stream); });
    }
    return std::move(sent.batch);
  }

 private:
  c10::Stream current_stream() const;

  c10::Device device_;
  std::optional<c10::Stream> stream_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/loading/transfer_inl.hpp>
#endif
