#pragma once

#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Device.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <concepts>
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
  /// With `workers`, whatever the source does on the device goes on the copy stream too. Without, it stays on
  /// the loop's stream, and so sees what the loop has written.
  Transfer(c10::Device device, bool workers);

  /// For as long as the source is called.
  c10::OptionalStreamGuard on_source_stream() const {
    return c10::OptionalStreamGuard(workers_ ? stream_ : std::nullopt);
  }

  /// On any thread.
  template <std::invocable Load>
  auto send(const Load& load) const {
    const auto source_guard = on_source_stream();
    InTransit<decltype(load())> sent{load()};
    const c10::OptionalStreamGuard copy_guard(stream_);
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
  /// On the loop's thread, once loading has stopped: its stream may overwrite what loads have read.
  void lead_current_stream() const noexcept;
  /// First thing on a worker.
  void bind_worker() const;

  /// On the loop's thread. Its stream waits for the copy, and the memory is not reused while it is at work.
  template <class Batch>
  Batch receive(InTransit<Batch> sent) const {
    if (sent.copied) {
      sent.copied->block(current_stream());
      for_each_tensor(sent.batch, [&](at::Tensor& tensor) { keep_for_current_stream(tensor); });
    }
    return std::move(sent.batch);
  }

 private:
  c10::Stream current_stream() const;
  void keep_for_current_stream(const at::Tensor& tensor) const;

  c10::Device device_;
  bool workers_;
  std::optional<c10::Stream> stream_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/data/detail/transfer_inl.hpp>
#endif
