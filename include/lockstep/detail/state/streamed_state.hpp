#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/formats/safetensors_header.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/transport/remote_reads.hpp>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>

namespace lockstep::detail {

/// A checkpoint on its way from the main rank's file. Its tensors are placeholders, whose values a rank gets
/// one at a time, and only if it asks.
class StreamedState {
 public:
  /// Collective. Only the main rank has the `file`, which has been verified.
  StreamedState(const Group& group, Json objects, std::optional<File> file)
      : file_(std::move(file)), reads_(group, [this](const RemoteReads::Piece& piece, char* out) {
          file_->read_at(piece.offset, out, static_cast<std::size_t>(piece.bytes));
        }) {
    std::string header;
    std::int64_t file_bytes = 0;
    succeed_together(group, [&] {
      if (!file_) return;
      header = read_safetensors_header(*file_);
      file_bytes = file_->size();
    });
    header = group.broadcast(header);
    state_.objects = std::move(objects);
    for (const auto& entry :
         parse_safetensors_header(header, group.broadcast(file_bytes), "Checkpointer").tensors) {
      const auto& placeholder = state_.file.tensors[entry.name] = allocate_entry(entry, at::kMeta);
      offsets_[placeholder.unsafeGetTensorImpl()] = std::ssize(header) + entry.begin;
    }
    state_.load = std::bind_front(&StreamedState::load, this);
  }
  StreamedState(const StreamedState&) = delete;
  StreamedState& operator=(const StreamedState&) = delete;

  SavedState& state() { return state_; }
  /// Values can be loaded only within its `during`.
  RemoteReads& reads() { return reads_; }

 private:
  at::Tensor load(const at::Tensor& placeholder, at::Tensor tensor) {
    reads_.read({.holder = 0,
                 .offset = offsets_.at(placeholder.unsafeGetTensorImpl()),
                 .bytes = static_cast<std::int64_t>(tensor.nbytes())},
                static_cast<char*>(tensor.mutable_data_ptr()));
    normalise_bools(tensor);
    return tensor;
  }

  std::optional<File> file_;
  RemoteReads reads_;
  SavedState state_;
  std::map<const void*, std::int64_t> offsets_;
};

}  // namespace lockstep::detail
