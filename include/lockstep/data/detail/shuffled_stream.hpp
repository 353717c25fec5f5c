#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/plan/detail/source_reader.hpp>
#include <lockstep/plan/options.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <map>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A stream, through a shuffle buffer, with lookahead. The slot that each item is drawn from depends only
/// on the key and on how many came before, so the buffer is rebuilt from a position and never saved.
template <StreamSource S>
class ShuffledStream {
 public:
  using Item = SourceItem<S>;
  static constexpr bool can_restart = SourceReader<S>::can_restart;

  /// A buffer of 0 keeps the order.
  ShuffledStream(S& source, std::int64_t buffer_size, std::uint64_t seed)
      : source_(source), buffer_size_(buffer_size), seed_(seed) {}

  std::optional<std::int64_t> size() const { return source_.size(); }

  /// Goes on after the first `offset` items of an epoch; false if it has fewer. A stream that cannot restart
  /// is one epoch, whatever the number.
  bool open(std::int64_t epoch, std::int64_t offset) {
    source_.restart(epoch);
    key_ = derive_seed(seed_, Purpose::shuffle, can_restart ? epoch : 0);
    buffer_.clear();
    ahead_.clear();
    // The last items leave a shrinking buffer by another rule, so the state is rebuilt from before those.
    drawn_ = std::max<std::int64_t>(offset - buffer_size_, 0);
    if (buffer_size_ == 0) return source_.skip(offset) == offset;
    if (drawn_ > 0 && !rebuild_buffer()) return false;
    while (drawn_ < offset) {
      if (!draw()) return false;
    }
    return true;
  }

  /// How many items are left, counting no further than `most`.
  std::int64_t look_ahead(std::int64_t most) {
    while (std::ssize(ahead_) < most) {
      auto item = buffer_size_ == 0 ? source_.next() : draw();
      if (!item) break;
      ahead_.push_back(std::move(*item));
    }
    return std::min(std::ssize(ahead_), most);
  }

  /// Appends up to `count` items.
  void take(std::int64_t count, std::vector<Item>& out) {
    for (auto left = look_ahead(count); left > 0; --left) {
      out.push_back(std::move(ahead_.front()));
      ahead_.pop_front();
    }
  }

  /// Gives up the rest of the epoch, and returns how many items it had in all.
  std::int64_t count_to_end() {
    buffer_.clear();
    ahead_.clear();
    constexpr std::int64_t stride = std::int64_t{1} << 40;
    for (auto skipped = stride; skipped == stride;) skipped = source_.skip(stride);
    return source_.position();
  }

 private:
  std::size_t slot(std::int64_t draw, std::size_t slots) const {
    return absorb(key_, static_cast<std::uint64_t>(draw)) % slots;
  }

  std::optional<Item> draw() {
    // One item more than the buffer holds: the newest replaces the one drawn.
    while (std::ssize(buffer_) <= buffer_size_) {
      auto item = source_.next();
      if (!item) break;
      buffer_.push_back(std::move(item));
    }
    if (buffer_.empty()) return std::nullopt;
    const auto slots = std::min(buffer_.size(), static_cast<std::size_t>(buffer_size_));
    buffer_[slot(drawn_++, slots)].swap(buffer_.back());
    auto item = std::move(buffer_.back());
    buffer_.pop_back();
    return item;
  }

  /// A slot holds the item that came in when it was last drawn from. Only those items are read.
  bool rebuild_buffer() {
    const auto slots = static_cast<std::size_t>(buffer_size_);
    std::map<std::int64_t, std::size_t> slot_of_item;
    std::vector<bool> known(slots);
    for (auto item = buffer_size_ + drawn_ - 1; slot_of_item.size() < slots; --item) {
      const auto index =
          item < buffer_size_ ? static_cast<std::size_t>(item) : slot(item - buffer_size_, slots);
      if (!known[index]) slot_of_item[item] = index;
      known[index] = true;
    }
    std::vector<std::optional<Item>> buffer(slots);
    for (const auto& [item, index] : slot_of_item) {
      source_.skip(item - source_.position());
      buffer[index] = source_.next();
      if (!buffer[index]) return false;
    }
    buffer_ = std::move(buffer);
    return true;
  }

  SourceReader<S> source_;
  std::int64_t buffer_size_;
  std::uint64_t seed_;
  std::uint64_t key_ = 0;
  std::int64_t drawn_ = 0;
  std::vector<std::optional<Item>> buffer_;
  std::deque<Item> ahead_;
};

}  // namespace lockstep::detail
