#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/dataset.hpp>
#include <lockstep/plan/detail/source_reader.hpp>
#include <lockstep/plan/options.hpp>

#include <algorithm>
#include <cstddef>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>
#include <type_traits>
#include <typeinfo>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A stream that a run or an evaluation is reading, or has read and cannot restart.
struct UsedStream {
  const void* address = nullptr;
  const std::type_info* type = nullptr;
  bool for_training = false;
  bool in_use = true;
  /// The object's own bytes before it was read, and as it was left. They tell it from a new stream at the
  /// same address, unless it keeps its position outside the object.
  std::string first_bytes{};
  std::string bytes{};
};

/// Refuses a stream whose position is not the reader's own: one that a run is training on, or that was read
/// before and cannot restart. Readers take items ahead, and how many depends on the layout.
class StreamUse {
 public:
  template <class Source>
  StreamUse(const Group& group, Source& source, bool for_training)
      : is_main_(group.is_main()), for_training_(for_training) {
    if constexpr (is_shared<Source>()) {
      address_ = std::addressof(source);
      size_ = sizeof(Source);
      type_ = &typeid(Source);
      can_restart_ = SourceReader<Source>::can_restart;
      require_unused();
    }
  }

  /// Refuses a copy of the stream that was last trained on, by the words that the reading changed: a copy
  /// need not have the same padding.
  void require_no_copy() const {
    if (address_ == nullptr || can_restart_) return;
    const std::scoped_lock lock(mutex);
    const auto last = std::ranges::find(streams.rbegin(), streams.rend(), true, &UsedStream::for_training);
    if (last == streams.rend() || *last->type != *type_ || last->bytes == last->first_bytes) return;
    constexpr std::size_t word = 4;
    for (std::size_t at = 0; at < size_; at += word) {
      const auto left = last->bytes.substr(at, word);
      if (left != last->first_bytes.substr(at, word) && left != bytes().substr(at, word)) return;
    }
    fail_as_used("Run");
  }

  /// Call before the first item is read.
  void begin() {
    if (address_ == nullptr) return;
    constexpr std::size_t remembered = 64;
    const std::scoped_lock lock(mutex);
    std::erase_if(streams, [&](const UsedStream& stream) { return is_this(stream); });
    const auto oldest = std::ranges::find(streams, false, &UsedStream::in_use);
    if (streams.size() >= remembered && oldest != streams.end()) streams.erase(oldest);
    streams.push_back({.address = address_,
                       .type = type_,
                       .for_training = for_training_,
                       .first_bytes = std::string(bytes()),
                       .bytes = std::string(bytes())});
    begun_ = true;
  }

  /// Call once nothing reads the stream any more.
  void end() noexcept {
    if (!std::exchange(begun_, false)) return;
    const std::scoped_lock lock(mutex);
    const auto stream =
        std::ranges::find_if(streams, [&](const UsedStream& other) { return is_this(other); });
    if (stream == streams.end()) return;
    stream->in_use = false;
    std::ranges::copy(bytes(), stream->bytes.begin());
    if (can_restart_) streams.erase(stream);
  }

  StreamUse(const StreamUse&) = delete;
  StreamUse& operator=(const StreamUse&) = delete;
  ~StreamUse() { end(); }

 private:
  /// True if two readers of the source would share one position.
  template <class Source>
  static constexpr bool is_shared() {
    if constexpr (StreamSource<Source> && !Dataset<Source>) return !SourceTraits<Source>::multi_pass;
    return false;
  }

  std::string_view bytes() const { return {static_cast<const char*>(address_), size_}; }
  bool is_this(const UsedStream& stream) const {
    return stream.address == address_ && *stream.type == *type_;
  }

  [[noreturn]] static void fail_as_used(const char* who) {
    fail<UsageError>(
        "{}: the stream was read before and cannot restart, so its next item depends on the layout; give "
        "it a reset(), or make a new one",
        who);
  }

  void require_unused() const {
    const char* who = for_training_ ? "Run" : "Evaluation";
    const std::scoped_lock lock(mutex);
    for (const auto& stream : streams) {
      require<UsageError>(!is_this(stream) || !stream.in_use || (can_restart_ && !stream.for_training),
                          "{}: the stream is being read for {}, which would lose the items taken here; give "
                          "a stream of its own",
                          who, stream.for_training ? "training" : "an evaluation");
      if (stream.in_use || *stream.type != *type_ || stream.bytes != bytes()) continue;
      // A run also refuses a copy of the stream that it read, since it would skip the consumed items again.
      if (stream.bytes != stream.first_bytes && (is_this(stream) || (for_training_ && stream.for_training)))
        fail_as_used(who);
      if (!is_this(stream) || !is_main_ || std::exchange(warned, true)) continue;
      warn(
          "{}: a stream that cannot restart was read at this address before; if it is the same one, its next "
          "item depends on the layout, so give it a reset()",
          who);
    }
  }

  // A stream belongs to the process, whichever group reads it.
  static inline std::mutex mutex;
  static inline std::vector<UsedStream> streams;
  static inline bool warned = false;

  bool is_main_;
  bool for_training_;
  const void* address_ = nullptr;  ///< Null for a source that needs no care.
  std::size_t size_ = 0;
  const std::type_info* type_ = nullptr;
  bool can_restart_ = false;
  bool begun_ = false;
};

}  // namespace lockstep::detail
