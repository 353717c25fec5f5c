#pragma once

#include <lockstep/checkpoint/detail/json_writer.hpp>
#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
#include <map>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Lets ranks read bytes that others hold, when they come to need them, with little memory on either side.
/// It works in rounds, in each of which every rank asks for one piece or for none.
class RemoteReads {
 public:
  /// Some bytes of one of a rank's numbered items.
  struct Piece {
    std::int64_t holder = -1;
    std::int64_t item = 0;
    std::int64_t offset = 0;
    std::int64_t bytes = 0;

    bool operator==(const Piece&) const = default;
  };

  static constexpr std::int64_t piece_bytes = 1 << 20;

  /// `provide` copies a piece that this rank holds.
  RemoteReads(Group group, std::function<void(const Piece&, char* out)> provide)
      : group_(std::move(group)), provide_(std::move(provide)) {}

  /// Collective. Does `work`, which may call `read`, and then serves until all ranks are done. Throws on all
  /// if it throws on any.
  void during(c10::function_ref<void()> work) {
    std::exception_ptr error;
    try {
      work();
    } catch (...) {
      error = std::current_exception();
    }
    while (group_.size() > 1 && round({}, nullptr) != Outcome::all_done) continue;
    // A holder's error comes first, since it causes its reader's error.
    for (const auto& each : {std::exchange(provide_error_, nullptr), error}) {
      succeed_together(group_, [&] {
        if (each) std::rethrow_exception(each);
      });
    }
  }

  void read(const Piece& wanted, char* out) {
    if (group_.size() == 1) return provide_(wanted, out);
    for (std::int64_t done = 0; done < wanted.bytes;) {
      const Piece piece{wanted.holder, wanted.item, wanted.offset + done,
                        std::min(piece_bytes, wanted.bytes - done)};
      if (round(piece, out + done) == Outcome::served) done += piece.bytes;
    }
  }

 private:
  enum class Outcome { served, not_served, all_done };

  /// Bounds what a holder has in memory.
  static constexpr int most_served = 8;

  /// Collective. A piece travels with one more byte, which says whether it is sound.
  Outcome round(const Piece& own, char* out) {
    const auto pieces = group_.all_gather(own);
    const bool all_alike = std::ranges::count(pieces, own) == group_.size();
    if (all_alike && own == Piece()) return Outcome::all_done;
    const auto received = all_alike ? broadcast(own) : exchange(pieces);
    if (received.numel() == 0) return Outcome::not_served;
    const auto* bytes = static_cast<const char*>(received.const_data_ptr());
    require<FileError>(bytes[own.bytes] != 0, "rank {} could not provide its data", own.holder);
    std::memcpy(out, bytes, static_cast<std::size_t>(own.bytes));
    return Outcome::served;
  }

  at::Tensor broadcast(const Piece& piece) {
    auto buffer = front_of(received_, piece.bytes + 1);
    if (piece.holder == group_.rank()) fill(piece, static_cast<char*>(buffer.mutable_data_ptr()));
    state_of(group_).host_channel->broadcast(buffer, static_cast<int>(piece.holder)).wait();
    return buffer;
  }

  at::Tensor exchange(const std::vector<Piece>& pieces) {
    std::vector<std::int64_t> to_each(pieces.size()), from_each(pieces.size());
    std::int64_t to_all = 0, from_all = 0;
    for (int rank = 0, served = 0; rank < group_.size(); ++rank) {
      const auto& piece = pieces[rank];
      if (piece == Piece() || served++ >= most_served) continue;
      if (piece.holder == group_.rank()) to_all += to_each[rank] = piece.bytes + 1;
      if (rank == group_.rank()) from_all = from_each[piece.holder] = piece.bytes + 1;
    }
    const auto sent = front_of(sent_, to_all);
    auto* next = static_cast<char*>(sent.mutable_data_ptr());
    for (int rank = 0; rank < group_.size(); next += to_each[rank++]) {
      if (to_each[rank] > 0) fill(pieces[rank], next);
    }
    auto received = front_of(received_, from_all);
    state_of(group_)
        .host_channel->all_to_all(received, sent, std::move(from_each), std::move(to_each))
        .wait();
    return received;
  }

  static at::Tensor front_of(at::Tensor& buffer, std::int64_t bytes) {
    if (!buffer.defined() || buffer.numel() < bytes) buffer = at::empty(bytes, at::kByte);
    return buffer.narrow(0, 0, bytes);
  }

  void fill(const Piece& piece, char* out) {
    out[piece.bytes] = 0;
    try {
      provide_(piece, out);
      out[piece.bytes] = 1;
    } catch (...) {
      provide_error_ = std::current_exception();
    }
  }

  Group group_;
  std::function<void(const Piece&, char*)> provide_;
  std::exception_ptr provide_error_;
  at::Tensor sent_;
  at::Tensor received_;
};

/// Brings the state that only other ranks hold to the main one, for a checkpoint.
class DistributedState {
 public:
  /// Collective. `capture` gives what this rank has to add. It is not called on the main rank.
  DistributedState(const Group& group, c10::function_ref<SavedState()> capture)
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
  DistributedState(const DistributedState&) = delete;
  DistributedState& operator=(const DistributedState&) = delete;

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
      const auto description = parse_json(text);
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
  std::string description_;  ///< This rank's objects and the forms of its tensors, as JSON.
  std::vector<at::Tensor> tensors_;
  at::Tensor on_host_;  ///< The tensor that is being read.
  std::vector<std::int64_t> description_sizes_;
  std::map<std::string, RemoteReads::Piece> sources_;
};

/// A checkpoint on its way from the main rank's file. Its tensors are placeholders, whose values a rank gets
/// one at a time, and only if it asks.
class StreamedState {
 public:
  /// Collective. Only the main rank has the `file`, which has been verified.
  StreamedState(const Group& group, Json objects, int format, std::optional<File> file)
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
    state_.format = format;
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
