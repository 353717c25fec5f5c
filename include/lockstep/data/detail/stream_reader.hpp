#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/layout.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/reading.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/source_reader.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <deque>
#include <iterator>
#include <map>
#include <memory>
#include <numeric>
#include <optional>
#include <string>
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
      : source_(source, seed), buffer_size_(buffer_size), seed_(seed) {}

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

inline std::int64_t shuffle_buffer_size(const LoaderOptions& options) {
  return options.shuffle ? options.shuffle_buffer : 0;
}

/// Gives a read step its items, which have the positions from its first key on.
template <class Item>
void set_items(ReadStep& read, std::vector<Item> items) {
  read.indices.resize(items.size());
  std::iota(read.indices.begin(), read.indices.end(), read.keys.first_position);
  read.items = std::make_shared<const std::vector<Item>>(std::move(items));
}

/// The steps of a stream that every rank reads in full: those that a dataset of the same items would have.
template <StreamSource S>
class StreamReader : public StepReader {
  using Item = SourceItem<S>;
  static constexpr bool can_restart = ShuffledStream<S>::can_restart;

 public:
  StreamReader(S& source, const Layout& layout, const ReadOptions& options)
      : stream_(source, shuffle_buffer_size(options.loader), options.seed),
        size_(stream_.size()),
        layout_(layout),
        options_(options) {
    require_keyed_order(options, "a stream");
  }

  OrderIdentity identity() const override {
    return {{SourceShape::Kind::stream, size_},
            {{"shuffle_buffer", std::to_string(shuffle_buffer_size(options_.loader))}}};
  }

  RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                   const Progress& start) const override {
    auto planned = start;
    if (size_.value_or(0) > 0) planned.position = add_product(start.position % *size_, start.epoch, *size_);
    return plan_of(options_, size_, planned).extent(length, tokens_per_sample);
  }

  Progress carry_over(const Progress& saved) const override {
    return fit_to_epoch(global_rule(options_), saved, size_, can_restart);
  }

  void start(const Progress& progress) override {
    progress_ = progress;
    open_epoch_ = progress.epoch;
    require(
        stream_.open(progress.epoch, progress.position),
        "Loader: the stream has fewer than the {} items that the run has consumed; give the same stream as "
        "before, at its start",
        progress.position);
  }

  std::optional<ReadStep> read() override {
    // An epoch's end leaves the stream alone until another step is asked for.
    if (can_restart && open_epoch_ != progress_.epoch) open(progress_.epoch);
    const auto rule = global_rule(options_);
    const auto fewest = rule.fewest(progress_);
    if (const auto found = stream_.look_ahead(fewest); found < fewest) {
      require(!can_restart && progress_.steps > 0,
              "Loader: epoch {} of the stream has {} items, too few for a step; give it {} or more",
              progress_.epoch, found, fewest);
      return std::nullopt;
    }

    Items supply{*this};
    const auto planned = rule.next(progress_, supply);
    progress_ = planned.after;
    const auto [step, own] = cut_step(planned, options_, layout_);
    ReadStep read{.step = step, .keys = {options_.seed, planned.before.samples + own.begin}};
    if (const auto left = stream_.look_ahead(rule.fewest(progress_)); left < rule.fewest(progress_))
      read.step.left_unused = left;
    const auto first = std::make_move_iterator(supply.taken.begin());
    set_items(read, std::vector<Item>(first + own.begin, first + own.end));
    return read;
  }

 private:
  /// The stream as a StepSupply, which keeps the items of one step.
  struct Items {
    StreamReader& reader;
    std::vector<Item> taken{};

    std::int64_t left(const Progress& /*at*/, std::int64_t most) { return reader.stream_.look_ahead(most); }

    std::int64_t take(Progress& at, std::int64_t count) {
      while (true) {
        const auto had = std::ssize(taken);
        reader.stream_.take(count - had, taken);
        require(std::ssize(taken) > had, "Loader: epoch {} of the stream has no items; give it some",
                at.epoch);
        at.position += std::ssize(taken) - had;
        if (!can_restart || std::ssize(taken) == count) return std::ssize(taken);
        at.position = 0;
        reader.open(++at.epoch);
      }
    }

    std::int64_t epoch_start(const Progress& at) const { return can_restart ? 0 : at.position; }
  };

  void open(std::int64_t epoch) {
    stream_.open(epoch, 0);
    open_epoch_ = epoch;
  }

  ShuffledStream<S> stream_;
  std::optional<std::int64_t> size_;
  Layout layout_;
  ReadOptions options_;
  Progress progress_;
  std::int64_t open_epoch_ = 0;
};

}  // namespace lockstep::detail
