#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/data/data_source.hpp>
#include <lockstep/data/dataset.hpp>
#include <lockstep/data/detail/dataset_readers.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/detail/stream_readers.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/detail/source_reader.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/shards.hpp>

#include <ATen/core/Generator.h>
#include <fmt/format.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <type_traits>
#include <vector>

namespace lockstep::detail {

struct NoData {};

/// A stream whose items are gone once they are read.
template <class T>
concept ReadOnce = !Dataset<T> && StreamSource<T> && !SourceReader<T>::can_restart;

/// For each kind of source: its reader, how that refers to a sample, and how samples become a batch.
template <class Source>
struct SourceKind;

template <class Source>
  requires std::is_same_v<std::remove_const_t<Source>, NoData>
struct SourceKind<Source> {
  using SampleRef = std::int64_t;

  static std::unique_ptr<StepReader<SampleRef>> make_reader(Source& /*source*/, const Group& group,
                                                            const BatchOptions& options) {
    return make_position_reader(group.layout(), options);
  }
  static Positions load(Source& /*source*/, const std::vector<SampleRef>& /*positions*/, Range part,
                        SampleKeys keys) {
    return {keys.first_position, part.size()};
  }
};

template <Dataset Source>
struct SourceKind<Source> {
  using SampleRef = std::int64_t;

  static std::unique_ptr<StepReader<SampleRef>> make_reader(Source& dataset, const Group& group,
                                                            const BatchOptions& options) {
    require(
        !source_is_sharded(dataset),
        "Loader: the dataset is already sharded, and would be split again; give every rank the whole of it");
    const auto size = sample_count(dataset);
    require(size >= 1, "Loader: the dataset has {} samples; give it 1 or more", size);
    if constexpr (HasShards<Source>) {
      return make_shards_reader(size, dataset.shards(), group.layout(), options);
    } else {
      return make_dataset_reader(size, group.layout(), options);
    }
  }
  static auto load(Source& dataset, const std::vector<SampleRef>& indices, Range part, SampleKeys keys) {
    return fetch(dataset, {indices.data() + part.begin, indices.data() + part.end}, keys);
  }
};

template <StreamSource Source>
  requires(!Dataset<Source>)
struct SourceKind<Source> {
  using SampleRef = SourceItem<Source>;

  static std::unique_ptr<StepReader<SampleRef>> make_reader(Source& stream, const Group& group,
                                                            const BatchOptions& options) {
    if (options.loader.reading == Reading::per_rank || source_is_sharded(stream)) {
      return std::make_unique<RankStreamReader<Source>>(stream, group, options);
    }
    return std::make_unique<StreamReader<Source>>(stream, group.layout(), options);
  }

  /// The items stay as they are, for a second pass over the step.
  static auto load(Source& stream, const std::vector<SampleRef>& items, Range part, SampleKeys keys) {
    const auto prepare = [&](std::int64_t i) {
      const SampleRef& item = items[static_cast<std::size_t>(part.begin + i)];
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

}  // namespace lockstep::detail
