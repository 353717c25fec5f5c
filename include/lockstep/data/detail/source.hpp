#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/data_source.hpp>
#include <lockstep/data/dataset.hpp>
#include <lockstep/data/detail/dataset_readers.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/rank_stream_reader.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/detail/stream_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/model/detail/tensors.hpp>
#include <lockstep/plan/detail/source_reader.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/shards.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <fmt/format.h>

#include <cstdint>
#include <memory>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// A loaded micro-batch, whatever its type.
class AnyBatch {
 public:
  virtual ~AnyBatch() = default;
  virtual void visit_tensors(c10::function_ref<void(at::Tensor&)> visit) = 0;
};

/// `Batch` is a reference for the program's own object, whose tensors stay as and where they are.
template <class Batch>
struct HeldBatch final : AnyBatch {
  explicit HeldBatch(Batch&& loaded) : batch(std::forward<Batch>(loaded)) {}

  void visit_tensors(c10::function_ref<void(at::Tensor&)> visit) override {
    if constexpr (!std::is_reference_v<Batch>) for_each_tensor(batch, visit);
  }

  Batch batch;
};

/// A dataset or a stream, whatever its type.
class AnySource {
 public:
  virtual ~AnySource() = default;

  /// The options that this source is read with, given the program's.
  virtual ReadOptions fitted(ReadOptions options) const { return options; }

  virtual std::unique_ptr<StepReader> make_reader(const Group& group, const ReadOptions& options) = 0;

  /// Loads `part` of the samples of `read`, on any thread. Throws SampleFailure.
  virtual std::unique_ptr<AnyBatch> load(const ReadStep& read, Range part) = 0;

  /// For a dataset. A stream is told by its reader.
  virtual void set_epoch(std::int64_t /*epoch*/) {}

  virtual DataSummary summary() const { return {}; }

  /// Visits all the tensors of a dataset that is in memory. False for any other source.
  virtual bool visit_all(TensorVisitor /*visit*/) const { return false; }

  /// How many samples may be fetched only to know a dataset again.
  virtual std::int64_t samples_to_compare() const { return 0; }

  /// The indices that the program sees for `part` of the samples of `read`.
  virtual std::vector<std::int64_t> indices(const ReadStep& read, Range part) const {
    return {read.indices.begin() + part.begin, read.indices.begin() + part.end};
  }
};

struct NoData {};

/// A stream whose items are gone once they are read.
template <class T>
concept ReadOnce = !Dataset<T> && StreamSource<T> && !SourceReader<T>::can_restart;

/// The AnySource of a `Source`, which must outlive it. Its `Batch` is the type that it loads.
template <class Source>
class SourceOf;

template <>
class SourceOf<NoData> : public AnySource {
 public:
  using Batch = Positions;

  explicit SourceOf(NoData /*source*/ = {}) {}

  std::unique_ptr<StepReader> make_reader(const Group& group, const ReadOptions& options) override {
    return make_position_reader(group.layout(), options);
  }

  std::unique_ptr<AnyBatch> load(const ReadStep& read, Range part) override {
    return std::make_unique<HeldBatch<Batch>>(Positions{read.keys.first_position + part.begin, part.size()});
  }
};

template <Dataset Source>
class SourceOf<Source> final : public AnySource {
 public:
  using Batch = decltype(fetch(std::declval<Source&>(), {}, {}));

  explicit SourceOf(Source& dataset) : dataset_(dataset) {}

  std::unique_ptr<StepReader> make_reader(const Group& group, const ReadOptions& options) override {
    require(
        !source_is_sharded(dataset_),
        "Loader: the dataset is already sharded, and would be split again; give every rank the whole of it");
    const auto size = sample_count(dataset_);
    require(size >= 1, "Loader: the dataset has {} samples; give it 1 or more", size);
    if constexpr (HasShards<Source>) {
      return make_shards_reader(size, dataset_.shards(), group.layout(), options);
    } else {
      return make_dataset_reader(size, group.layout(), options);
    }
  }

  std::unique_ptr<AnyBatch> load(const ReadStep& read, Range part) override {
    const auto* indices = read.indices.data();
    return std::make_unique<HeldBatch<Batch>>(
        fetch(dataset_, {indices + part.begin, indices + part.end}, read.keys_from(part.begin)));
  }

  void set_epoch(std::int64_t epoch) override {
    const auto size = sample_count(dataset_);
    tell_epoch(dataset_, epoch);
    require(
        sample_count(dataset_) == size,
        "Loader: set_epoch({}) took the dataset from {} samples to {}; keep its size, or make it a stream",
        epoch, size, sample_count(dataset_));
  }

  DataSummary summary() const override { return summarise(dataset_); }

  bool visit_all(TensorVisitor visit) const override {
    return visit_if_in_memory(dataset_, {0, sample_count(dataset_)}, visit);
  }

  /// A container's samples cost next to nothing.
  std::int64_t samples_to_compare() const override {
    return HasIndexing<Source> && !HasGet<Source> ? 4096 : 64;
  }

 private:
  Source& dataset_;
};

/// Prepares and collates some items of a stream. They stay as they are, for a second pass over the step.
template <class Stream, class Item>
auto prepare_items(Stream& stream, const std::vector<Item>& items, Range part, SampleKeys keys) {
  const auto prepare = [&](std::int64_t i) {
    const Item& item = items[static_cast<std::size_t>(part.begin + i)];
    key_draws_for(keys.from(i));
    if constexpr (requires(at::Generator& generator) { stream.prepare(item, generator); }) {
      auto generator = generator_for(keys.from(i));
      return stream.prepare(item, generator);
    } else if constexpr (requires { stream.prepare(item); }) {
      return stream.prepare(item);
    } else {
      return item;
    }
  };
  return collate_each(stream, part.size(), prepare, [&](std::int64_t begin, std::int64_t end) {
    const auto first = keys.first_position + begin;
    if (end - begin == 1) return fmt::format("sample {} of the stream", first);
    return fmt::format("samples {} to {} of the stream", first, keys.first_position + end - 1);
  });
}

template <StreamSource Source>
  requires(!Dataset<Source>)
class SourceOf<Source> final : public AnySource {
  using Items = std::vector<SourceItem<Source>>;

 public:
  using Batch = decltype(prepare_items(std::declval<Source&>(), Items(), {}, {}));

  explicit SourceOf(Source& stream) : stream_(stream) {}

  std::unique_ptr<StepReader> make_reader(const Group& group, const ReadOptions& options) override {
    if (options.loader.reading == Reading::per_rank || source_is_sharded(stream_))
      return std::make_unique<RankStreamReader<Source>>(stream_, group, options);
    return std::make_unique<StreamReader<Source>>(stream_, group.layout(), options);
  }

  std::unique_ptr<AnyBatch> load(const ReadStep& read, Range part) override {
    const auto& items = *static_cast<const Items*>(read.items.get());
    return std::make_unique<HeldBatch<Batch>>(
        prepare_items(stream_, items, part, read.keys.from(part.begin)));
  }

  DataSummary summary() const override { return summarise(stream_); }

 private:
  Source& stream_;
};

template <class Source>
using BatchOf = typename SourceOf<Source>::Batch;

template <class Source>
std::unique_ptr<AnySource> any_source(Source& source) {
  return std::make_unique<SourceOf<Source>>(source);
}

}  // namespace lockstep::detail
