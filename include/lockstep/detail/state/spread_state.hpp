#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/formats/json.hpp>
#include <lockstep/detail/formats/safetensors_header.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/transport/remote_reads.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Brings the state that only other ranks hold to the main one, for a checkpoint.
class SpreadState {
 public:
  /// Collective. `capture` gives what this rank has to add. It is not called on the main rank.
  SpreadState(const Group& group, c10::function_ref<SavedState()> capture)
      : group_(group),
        reads_(group, [this](const RemoteReads::Piece& piece, char* out) { provide(piece, out); }) {
    succeed_together(group, [&] {
      if (group.is_main()) return;
      auto own = capture();
      auto entries = Json::array();
      for (const auto& entry : safetensors_header_of(own.file, "Checkpointer").tensors) {
        entries.push_back(Json::array({entry.name, entry.dtype, entry.shape}));
        tensors_.push_back(own.file.tensors.at(entry.name));
      }
      description_ = Json::array({std::move(own.objects), std::move(entries)}).dump();
    });
    description_sizes_ = group.all_gather(std::ssize(description_));
  }
  SpreadState(const SpreadState&) = delete;
  SpreadState& operator=(const SpreadState&) = delete;

  /// Collective. Does `work`, which may call the others, on the main rank. Throws on all ranks if it throws.
  void on_main(c10::function_ref<void()> work) {
    reads_.during([&] {
      if (group_.is_main()) work();
    });
  }

  /// The tensors that this adds are placeholders.
  void add_to(SavedState& state) {
    for (int rank = 1; rank < group_.size(); ++rank) {
      std::string text(static_cast<std::size_t>(description_sizes_[rank]), '\0');
      reads_.read({rank, description_item, 0, std::ssize(text)}, text.data());
      const auto description = Json::parse(text);
      merge(state.objects, description[0]);
      std::int64_t item = 0;
      for (const auto& form : description[1]) {
        const TensorEntry entry{form[0], form[1], form[2]};
        sources_.try_emplace(
            entry.name, RemoteReads::Piece{rank, item++, 0, checked_tensor_bytes(entry, "Checkpointer")});
        state.file.tensors.try_emplace(entry.name, allocate_entry(entry, at::kMeta));
      }
    }
  }

  /// Shows `sink` the values of a placeholder, piece by piece.
  void stream(const std::string& name, c10::function_ref<void(const void*, std::size_t)> sink) {
    const auto whole = sources_.at(name);
    std::vector<char> buffer(static_cast<std::size_t>(std::min(whole.bytes, RemoteReads::piece_bytes)));
    for (auto piece = whole; piece.offset < whole.bytes; piece.offset += piece.bytes) {
      piece.bytes = std::min(std::ssize(buffer), whole.bytes - piece.offset);
      reads_.read(piece, buffer.data());
      sink(buffer.data(), static_cast<std::size_t>(piece.bytes));
    }
  }

  /// Replaces the placeholders with their values.
  void fetch_all(SavedState& state) {
    for (auto& [name, tensor] : state.file.tensors) {
      if (!tensor.is_meta()) continue;
      tensor = at::empty(tensor.sizes(), tensor.scalar_type());
      reads_.read(sources_.at(name), static_cast<char*>(tensor.mutable_data_ptr()));
    }
  }

 private:
  static constexpr std::int64_t description_item = -1;

  /// Adds the fields that `to` lacks, at any depth.
  static void merge(Json& to, const Json& from) {
    if (to.is_array() && from.is_array()) {
      for (std::size_t index = 0; index < std::min(to.size(), from.size()); ++index)
        merge(to[index], from[index]);
    }
    if (!to.is_object() || !from.is_object()) return;
    for (const auto& [name, value] : from.get_ref<const Json::object_t&>()) {
      if (const auto [field, is_new] = to.emplace(name, value); !is_new) merge(*field, value);
    }
  }

  void provide(const RemoteReads::Piece& piece, char* out) {
    const char* bytes = description_.data();
    if (piece.item != description_item) {
      if (piece.offset == 0) on_host_ = host_view_or_copy(tensors_[static_cast<std::size_t>(piece.item)]);
      bytes = static_cast<const char*>(on_host_.const_data_ptr());
    }
    std::memcpy(out, bytes + piece.offset, static_cast<std::size_t>(piece.bytes));
  }

  Group group_;
  RemoteReads reads_;
  std::string description_;  ///< Of this rank's objects and tensors, as JSON.
  std::vector<at::Tensor> tensors_;
  at::Tensor on_host_;  ///< The one that is being read.
  std::vector<std::int64_t> description_sizes_;
  std::map<std::string, RemoteReads::Piece> sources_;
};

}  // namespace lockstep::detail
