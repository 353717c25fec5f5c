#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/fetch.hpp>
#include <lockstep/data/index_reader.hpp>
#include <lockstep/data/rank_files_reader.hpp>
#include <lockstep/data/rank_stream_reader.hpp>
#include <lockstep/data/stream_reader.hpp>
#include <lockstep/plan/source.hpp>

#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

namespace lockstep {

/// A micro-batch of a run that has no dataset.
struct Positions {
  std::int64_t first = 0;
  std::int64_t size = 0;

  void fields(auto&& field) {
    field("first", first);
    field("size", size);
  }
};

/// What a run, a loader or an evaluation takes its samples from.
template <class T>
concept DataSource = Dataset<T> || StreamSource<T>;

namespace detail {

struct NoData {};

/// A stream whose items are gone once they are read.
template <class T>
concept ReadOnce = !Dataset<T> && StreamSource<T> && !SourceReader<T>::can_restart;

/// For each kind of source: who decides its steps, in which units, and how those become a batch.
template <class Source>
struct SourceKind;

template <class Source>
  requires std::is_same_v<std::remove_const_t<Source>, NoData>
struct SourceKind<Source> {
  using Unit = std::int64_t;

  static std::unique_ptr<StepReader<Unit>> make_reader(Source& /*source*/, const Group& group,
                                                       const FeedOptions& options) {
    return std::make_unique<IndexReader>(std::nullopt, nullptr, group.layout(), options);
  }
  static Positions load(Source& /*source*/, const std::vector<Unit>& /*positions*/, Range part,
                        SampleKeys keys) {
    return {keys.first_position, part.size()};
  }
};

template <Dataset Source>
struct SourceKind<Source> {
  using Unit = std::int64_t;

  static std::unique_ptr<StepReader<Unit>> make_reader(Source& dataset, const Group& group,
                                                       const FeedOptions& options) {
    require(
        !source_is_sharded(dataset),
        "Loader: the dataset is already sharded, and would be split again; give every rank the whole of it");
    const auto size = sample_count(dataset);
    require(size >= 1, "Loader: the dataset has {} samples; give it 1 or more", size);
    const bool per_rank = options.loader.reading == Reading::per_rank;
    if constexpr (HasShards<Source>) {
      const Shards& shards = dataset.shards();
      require(shards.total() == size,
              "Loader: the dataset's size() is {}, but its shards hold {}; make them agree", size,
              shards.total());
      if (per_rank) return std::make_unique<RankFilesReader>(shards, group.layout(), options);
      return std::make_unique<IndexReader>(size, &shards, group.layout(), options);
    } else {
      require(
          !per_rank,
          "Loader: Reading::per_rank shares out files; give the dataset a shards(), or use Reading::global");
      return std::make_unique<IndexReader>(size, nullptr, group.layout(), options);
    }
  }
  static auto load(Source& dataset, const std::vector<Unit>& indices, Range part, SampleKeys keys) {
    return fetch(dataset, {indices.data() + part.begin, indices.data() + part.end}, keys);
  }
};

template <StreamSource Source>
  requires(!Dataset<Source>)
struct SourceKind<Source> {
  using Unit = SourceItem<Source>;

  static std::unique_ptr<StepReader<Unit>> make_reader(Source& stream, const Group& group,
                                                       const FeedOptions& options) {
    if (options.loader.reading == Reading::per_rank || source_is_sharded(stream)) {
      return std::make_unique<RankStreamReader<Source>>(stream, group, options);
    }
    return std::make_unique<StreamReader<Source>>(stream, group.layout(), options);
  }

  /// The items stay as they are, for a second pass over the step.
  static auto load(Source& stream, const std::vector<Unit>& items, Range part, SampleKeys keys) {
    const auto prepare = [&](std::int64_t i) {
      const Unit& item = items[static_cast<std::size_t>(part.begin + i)];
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
};

}  // namespace detail
}  // namespace lockstep
