#pragma once

#include <lockstep/data/detail/source.hpp>
#include <lockstep/model/detail/device.hpp>

#include <ATen/core/Tensor.h>
#include <c10/core/Event.h>
#include <c10/core/StreamGuard.h>

#include <memory>
#include <optional>
#include <utility>

namespace lockstep::detail {

struct InTransit {
  std::unique_ptr<AnyBatch> batch{};
  std::optional<c10::Event> copied{};
};

/// Moves batches to the device through pinned memory, on a stream of its own, so that the copy overlaps
/// the loop's kernels and the host never waits for it.
class Transfer {
 public:
  /// With `workers`, whatever the source does on the device goes on the copy stream too. Without, it stays on
  /// the loop's stream, and so sees what the loop has written.
  Transfer(c10::Device device, bool workers) : device_(device), workers_(workers) {
    if (!device.is_cpu()) stream_ = side_stream(device, SideWork::copies);
  }

  /// A guard to hold while the source is called.
  c10::OptionalStreamGuard on_source_stream() const {
    return c10::OptionalStreamGuard(workers_ ? stream_ : std::nullopt);
  }

  /// Starts the copy of a batch, on any thread.
  InTransit send(std::unique_ptr<AnyBatch> batch) const {
    const c10::OptionalStreamGuard copy_guard(stream_);
    batch->visit_tensors([&](at::Tensor& tensor) {
      if (tensor.device() == device_) return;
      const bool pin = tensor.is_cpu() && tensor.layout() == at::kStrided;
      tensor = (pin ? tensor.contiguous(tensor.suggest_memory_format()).pin_memory() : tensor)
                   .to(device_, /*non_blocking=*/pin);
    });
    InTransit sent{std::move(batch)};
    if (stream_) sent.copied.emplace(device_.type()).record(*stream_);
    return sent;
  }

  /// On the loop's thread. Its stream waits for the copy, and the memory is not reused while that stream
  /// works.
  std::unique_ptr<AnyBatch> receive(InTransit sent) const {
    if (sent.copied) {
      sent.copied->block(current_stream(device_));
      sent.batch->visit_tensors([&](at::Tensor& tensor) { keep_for_current_stream(tensor); });
    }
    return std::move(sent.batch);
  }

  /// On the loop's thread, before loading starts: loads may read what its stream has written so far.
  void follow_current_stream() const {
    if (stream_) order_streams(current_stream(device_), *stream_);
  }

  /// On the loop's thread, once loading has stopped: its stream may overwrite what loads have read.
  void lead_current_stream() const noexcept {
    if (stream_) ignoring_device_errors([&] { order_streams(*stream_, current_stream(device_)); });
  }

  /// A worker calls this first.
  void bind_worker() const { bind_thread_to(device_); }

 private:
  void keep_for_current_stream(const at::Tensor& tensor) const {
    if (tensor.layout() == at::kStrided) return tensor.record_stream(current_stream(device_));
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

  c10::Device device_;
  bool workers_;
  std::optional<c10::Stream> stream_;
};

}  // namespace lockstep::detail
