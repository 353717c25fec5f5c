#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/transport/channel.hpp>
#include <lockstep/detail/transport/together.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/util/FunctionRef.h>

#include <algorithm>
#include <cstdint>
#include <cstring>
#include <exception>
#include <functional>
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
    // That a piece could not be provided is the cause of its reader's error.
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

}  // namespace lockstep::detail
