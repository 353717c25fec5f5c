#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/source.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/run/detail/part_keys.hpp>

#include <compare>
#include <cstdint>
#include <functional>
#include <iterator>
#include <memory>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep {

/// A fixed number of environments, subdomains or the like, shared among the ranks in consecutive runs. A
/// cheap handle, which `Run::add_parts` returns. Iterating it gives this rank's, of which there may be none,
/// each under default generators of its own.
template <class Part>
class Parts {
 public:
  class Iterator {
   public:
    using iterator_concept = std::contiguous_iterator_tag;
    using iterator_category = std::random_access_iterator_tag;
    using value_type = Part;
    using difference_type = std::ptrdiff_t;
    using pointer = Part*;
    using reference = Part&;

    Iterator() = default;

    Part& operator*() const { return *operator->(); }
    Part* operator->() const {
      if (loop_) detail::PartKeys::visit(*loop_, index_);
      return own_->data() + index_;
    }
    Part& operator[](difference_type offset) const { return *(*this + offset); }

    Iterator& operator+=(difference_type offset) {
      index_ += offset;
      if (index_ == std::ssize(*own_)) loop_.reset();
      return *this;
    }
    Iterator& operator-=(difference_type offset) { return *this += -offset; }
    Iterator& operator++() { return *this += 1; }
    Iterator& operator--() { return *this -= 1; }
    Iterator operator++(int) { return std::exchange(*this, *this + 1); }
    Iterator operator--(int) { return std::exchange(*this, *this - 1); }
    friend Iterator operator+(Iterator iterator, difference_type offset) { return iterator += offset; }
    friend Iterator operator+(difference_type offset, Iterator iterator) { return iterator += offset; }
    friend Iterator operator-(Iterator iterator, difference_type offset) { return iterator -= offset; }
    difference_type operator-(const Iterator& other) const { return index_ - other.index_; }
    bool operator==(const Iterator& other) const { return index_ == other.index_; }
    auto operator<=>(const Iterator& other) const { return index_ <=> other.index_; }

   private:
    friend Parts;

    Iterator(std::vector<Part>& own, difference_type index, std::shared_ptr<detail::PartKeys::Loop> loop)
        : own_(&own), index_(index), loop_(std::move(loop)) {}

    std::vector<Part>* own_ = nullptr;
    difference_type index_ = 0;
    std::shared_ptr<detail::PartKeys::Loop> loop_;
  };

  /// The parts in the whole job.
  std::int64_t count() const { return count_; }
  /// The index of this rank's first part, and how many parts it has.
  std::int64_t first() const { return first_; }
  std::int64_t size() const { return std::ssize(*own_); }

  int rank_of(std::int64_t index) const {
    detail::require(index >= 0 && index < count_, "Parts: the index is {}; give 0 to {}", index, count_ - 1);
    return detail::StepChains(count_, max_ranks_).rank_of(index, ranks_);
  }

  /// One of this rank's parts, by its index in the job.
  Part& operator[](std::int64_t index) const {
    if (index < first_ || index - first_ >= size())
      detail::fail<UsageError>("Parts: part {} is on rank {}; use it only there", index, rank_of(index));
    return (*own_)[static_cast<std::size_t>(index - first_)];
  }

  Iterator begin() const { return {*own_, 0, own_->empty() ? nullptr : detail::PartKeys::begin_loop(keys_)}; }
  Iterator end() const { return {*own_, size(), nullptr}; }

 private:
  friend class Run;

  Parts(std::int64_t count, std::int64_t first, int ranks, std::optional<int> max_ranks,
        std::shared_ptr<std::vector<Part>> own, std::shared_ptr<detail::PartKeys> keys)

      : count_(count),
        first_(first),
        ranks_(ranks),
        max_ranks_(max_ranks),
        own_(std::move(own)),
        keys_(std::move(keys)) {}

  std::int64_t count_;
  std::int64_t first_;
  int ranks_;
  std::optional<int> max_ranks_;
  std::shared_ptr<std::vector<Part>> own_;
  std::shared_ptr<detail::PartKeys> keys_;
};

namespace detail {

/// Steps in which each part is one micro-batch.
template <class Part>
class SourceOf<Parts<Part>> final : public SourceOf<NoData> {
 public:
  using Batch = Part&;

  explicit SourceOf(Parts<Part> parts) : parts_(std::move(parts)) {}

  ReadOptions fitted(ReadOptions options) const override {
    const auto samples = add_product(0, parts_.count(), *options.micro_batch);
    const auto batch = options.batch.value_or(samples);
    require(batch.stages().size() == 1 && (batch.largest_size() == samples || batch.largest_size() == 1),
            "Run: batch is {}, but a step has {} parts of {} samples (micro_batch); give {}, or leave it out",
            batch.describe(), parts_.count(), *options.micro_batch, samples);
    options.batch = samples;
    options.loader.workers = 0;
    return options;
  }

  std::unique_ptr<AnyBatch> load(const ReadStep& /*read*/, Range samples) override {
    return std::make_unique<HeldBatch<Batch>>(parts_[index_of(samples)]);
  }

  std::vector<std::int64_t> indices(const ReadStep& /*read*/, Range samples) const override {
    return {index_of(samples)};
  }

 private:
  /// All parts have as many samples.
  std::int64_t index_of(Range samples) const { return parts_.first() + samples.begin / samples.size(); }

  Parts<Part> parts_;
};

}  // namespace detail
}  // namespace lockstep
