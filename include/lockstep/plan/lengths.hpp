#pragma once

#include <lockstep/core/detail/require.hpp>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <utility>
#include <vector>

namespace lockstep {

/// The length of each sample of a dataset, by which a step is sorted so that little of it is padding.
class SampleLengths {
 public:
  SampleLengths() = default;

  template <std::integral Length>
  SampleLengths(std::vector<Length> lengths) : count_(std::ssize(lengths)) {
    length_of_ = [all = std::make_shared<const std::vector<Length>>(std::move(lengths))](std::int64_t index) {
      return static_cast<std::int64_t>((*all)[static_cast<std::size_t>(index)]);
    };
  }

  /// A function of the index. Every rank calls it for all the samples of a step, on any thread.
  template <std::invocable<std::int64_t> Function>
  SampleLengths(Function length_of) : length_of_(std::move(length_of)) {}

  explicit operator bool() const { return static_cast<bool>(length_of_); }
  std::int64_t of(std::int64_t index) const { return length_of_(index); }

 private:
  friend void require_lengths_for(const SampleLengths& lengths, std::int64_t size, const char* who) {
    detail::require(lengths.count_ < 0 || lengths.count_ == size,
                    "{}: there are {} lengths, but the dataset has {} samples; give one for each", who,
                    lengths.count_, size);
  }

  std::function<std::int64_t(std::int64_t)> length_of_;
  std::int64_t count_ = -1;  ///< Unknown for a function.
};

}  // namespace lockstep
