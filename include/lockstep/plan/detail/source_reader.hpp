#pragma once

#include <lockstep/core/detail/draw_key.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/plan/options.hpp>

#include <algorithm>
#include <concepts>
#include <cstdint>
#include <iterator>
#include <optional>
#include <type_traits>
#include <utility>

namespace lockstep::detail {

template <class S>
struct SourceTraits {
  using Iterator = decltype(std::ranges::begin(std::declval<S&>()));
  using Item = std::iter_value_t<Iterator>;
  /// Items that cannot be copied are moved out of their range, and are then gone.
  static constexpr bool moves_out = !std::constructible_from<Item, std::iter_reference_t<Iterator>>;
  static constexpr bool multi_pass = std::forward_iterator<Iterator> && !moves_out;
};

template <NextSource S>
struct SourceTraits<S> {
  using Iterator = std::nullptr_t;
  using Item = std::remove_cvref_t<decltype(*std::declval<S&>().next())>;
  static constexpr bool multi_pass = false;
};

template <StreamSource S>
using SourceItem = typename SourceTraits<S>::Item;

/// Reads any kind of source through one interface. The source must outlive it and stay where it is.
template <StreamSource S>
class SourceReader {
  using Traits = SourceTraits<S>;
  static constexpr bool has_reset = requires(S& source) { source.reset(); };
  static constexpr bool has_set_epoch = requires(S& source) { source.set_epoch(std::int64_t{}); };

 public:
  using Item = SourceItem<S>;
  static constexpr bool can_restart = has_reset || has_set_epoch || Traits::multi_pass;

  /// `seed` keys what the source draws from the default generators.
  explicit SourceReader(S& source, std::uint64_t seed = 0) : source_(&source), seed_(seed) {}

  /// Items taken or skipped since the start of the epoch.
  std::int64_t position() const { return position_; }
  std::optional<std::int64_t> size() const { return source_size(*source_); }

  /// Goes to the first item of an epoch. A source that cannot restart allows this only while untouched.
  void restart(std::int64_t epoch) {
    require<UsageError>(can_restart || (position_ == 0 && !ended_),
                        "lockstep: the stream cannot be read again for epoch {}; give it a reset()", epoch);
    next_draw_key = epoch_key_ = derive_seed(seed_, Purpose::stream, can_restart ? epoch : 0);
    if constexpr (has_set_epoch) source_->set_epoch(epoch);
    if constexpr (has_reset) source_->reset();
    if constexpr (can_restart) iterator_.reset();
    position_ = 0;
    ended_ = false;
  }

  std::optional<Item> next() {
    if (ended_) return std::nullopt;
    if constexpr (NextSource<S>) {
      if (auto item = take_next()) {
        ++position_;
        return std::optional<Item>(std::in_place, std::move(*item));
      }
    } else if (step()) {
      if constexpr (Traits::moves_out) {
        return std::optional<Item>(std::in_place, std::ranges::iter_move(*iterator_));
      } else {
        return std::optional<Item>(std::in_place, **iterator_);
      }
    }
    ended_ = true;
    return std::nullopt;
  }

  /// Returns how many items there were to skip.
  std::int64_t skip(std::int64_t count) {
    if (ended_ || count <= 0) return 0;
    const auto start = position_;
    if constexpr (!NextSource<S>) {
      skip_in_range(count);
    } else if constexpr (requires { static_cast<std::int64_t>(source_->skip(count)); }) {
      position_ += static_cast<std::int64_t>(source_->skip(count));
    } else if constexpr (requires { source_->skip(count); }) {
      require<UsageError>(size().has_value(),
                          "lockstep: the stream has no size() and its skip() returns nothing; return how "
                          "many items were skipped");
      const auto available = std::min(count, *size() - position_);
      source_->skip(available);
      position_ += available;
    } else {
      while (position_ - start < count && take_next()) ++position_;
    }
    ended_ = position_ - start < count;
    return position_ - start;
  }

 private:
  void key_draws() const { next_draw_key = absorb(epoch_key_, static_cast<std::uint64_t>(position_)); }

  auto take_next() {
    key_draws();
    return source_->next();
  }

  /// Moves onto the next item of a range. The iterator rests on the last one taken, so nothing is read early.
  bool step() {
    key_draws();
    if (iterator_) {
      ++*iterator_;
    } else {
      iterator_.emplace(std::ranges::begin(*source_));
    }
    if (*iterator_ == std::ranges::end(*source_)) return false;
    ++position_;
    return true;
  }

  void skip_in_range(std::int64_t count) {
    using Iterator = typename Traits::Iterator;
    if (!step()) return;
    if constexpr (std::random_access_iterator<Iterator>) {
      auto jump = count - 1;
      if constexpr (std::sized_sentinel_for<decltype(std::ranges::end(*source_)), Iterator>) {
        jump = std::min(jump, static_cast<std::int64_t>(std::ranges::end(*source_) - *iterator_) - 1);
      } else if constexpr (!std::same_as<decltype(std::ranges::end(*source_)), std::unreachable_sentinel_t>) {
        jump = 0;
      }
      *iterator_ += static_cast<std::iter_difference_t<Iterator>>(jump);
      position_ += jump;
      count -= jump;
    }
    while (count > 1 && step()) --count;
  }

  S* source_;
  std::uint64_t seed_;
  std::uint64_t epoch_key_ = 0;
  std::optional<typename Traits::Iterator> iterator_;
  std::int64_t position_ = 0;
  bool ended_ = false;
};

}  // namespace lockstep::detail
