#pragma once

#include <lockstep/core/detail/draw_key.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/data/collate.hpp>
#include <lockstep/data/dataset.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/plan/options.hpp>
#include <lockstep/plan/shards.hpp>
#include <lockstep/random/seed.hpp>

#include <ATen/core/Generator.h>
#include <c10/util/Exception.h>
#include <c10/util/FunctionRef.h>
#include <fmt/format.h>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Carries what a dataset threw to the loop's thread, with the samples that it was reading.
struct SampleFailure {
  std::exception_ptr cause;
  std::string samples;
};

template <Dataset T>
std::int64_t sample_count(T& dataset) {
  const auto size = source_size(dataset);
  require(size.has_value(), "Loader: the dataset's size() is empty; return a size, or make it a stream");
  return *size;
}

inline at::Generator generator_for(SampleKeys keys) { return seed_worker(keys.seed, keys.position()); }

inline void key_draws_for(SampleKeys keys) {
  next_draw_key = derive_seed(keys.seed, Purpose::load, keys.position());
}

/// Calls `set_epoch` on a dataset that has one, or on the one that LibTorch's `map` has wrapped.
template <class T>
void tell_epoch(T& dataset, std::int64_t epoch) {
  if constexpr (requires { dataset.set_epoch(epoch); }) {
    dataset.set_epoch(epoch);
  } else if constexpr (GetsTorchBatches<T> && requires { dataset.dataset(); }) {
    tell_epoch(const_cast<std::remove_cvref_t<decltype(dataset.dataset())>&>(dataset.dataset()), epoch);
  }
}

template <class Source, class Item>
auto collate_for(Source& source, std::vector<Item>&& items) {
  if constexpr (requires { source.collate(std::move(items)); }) {
    return source.collate(std::move(items));
  } else {
    return lockstep::collate(items);
  }
}

/// Collates `make(i)` for each i below `count`. `name(begin, end)` says which samples some of those are.
template <class Source, class Make, class Name>
auto collate_each(Source& source, std::int64_t count, const Make& make, const Name& name) {
  std::vector<std::decay_t<decltype(make(count))>> items;
  items.reserve(static_cast<std::size_t>(count));
  std::int64_t made = 0;
  try {
    for (; made < count; ++made) items.push_back(make(made));
    return collate_for(source, std::move(items));
  } catch (...) {
    throw SampleFailure{std::current_exception(), made < count ? name(made, made + 1) : name(0, count)};
  }
}

template <class T>
auto get_item(T& dataset, std::int64_t index, SampleKeys keys) {
  if constexpr (GetsRandomItems<T>) {
    auto generator = generator_for(keys);
    return dataset.get(index, generator);
  } else if constexpr (HasGet<T>) {
    return dataset.get(index);
  } else {
    return dataset[static_cast<std::size_t>(index)];
  }
}

template <class T>
auto get_whole_batch(T& dataset, Indices indices, SampleKeys keys) {
  if constexpr (GetsRandomBatches<T>) {
    std::vector<at::Generator> generators;
    generators.reserve(indices.size());
    for (std::int64_t i = 0; i < std::ssize(indices); ++i) generators.push_back(generator_for(keys.from(i)));
    return dataset.get_batch(indices, std::span(generators));
  } else if constexpr (GetsBatches<T>) {
    return dataset.get_batch(indices);
  } else {
    const std::vector<std::size_t> request(indices.begin(), indices.end());
    auto batch = dataset.get_batch(c10::ArrayRef<std::size_t>(request));
    if constexpr (instance_of<decltype(batch), std::vector>) {
      return collate_for(dataset, std::move(batch));
    } else {
      return batch;
    }
  }
}

/// After a whole batch has failed: its first sample that fails alone too, or else all of them.
template <class T>
Indices failing_samples(T& dataset, Indices indices, SampleKeys keys) {
  for (std::size_t i = 0; i < indices.size() && indices.size() > 1; ++i) {
    try {
      get_whole_batch(dataset, indices.subspan(i, 1), keys.from(static_cast<std::int64_t>(i)));
    } catch (...) {
      return indices.subspan(i, 1);
    }
  }
  return indices;
}

/// One batch, by the best way that the dataset offers. Throws SampleFailure.
template <Dataset T>
auto fetch(T& dataset, Indices indices, SampleKeys keys) {
  if constexpr (GetsRandomBatches<T> || (!GetsRandomItems<T> && (GetsBatches<T> || !GetsItems<T>))) {
    try {
      key_draws_for(keys);
      return get_whole_batch(dataset, indices, keys);
    } catch (...) {
      throw SampleFailure{std::current_exception(), name_samples(failing_samples(dataset, indices, keys))};
    }
  } else {
    const auto* index = indices.data();
    return collate_each(
        dataset, std::ssize(indices),
        [&](std::int64_t i) {
          key_draws_for(keys.from(i));
          return get_item(dataset, index[i], keys.from(i));
        },
        [&](std::int64_t begin, std::int64_t end) { return name_samples({index + begin, index + end}); });
  }
}

/// What a run says and compares of its data, besides their order. Each text may be empty.
struct DataSummary {
  std::string files{};
  std::string digest{};
  bool from_files = false;
};

/// True if the digest of `source` is that of files. A dataset that wraps others has a friend `wraps_files`.
template <class Source>
bool reads_files(const Source& source) {
  if constexpr (HasShards<Source>) {
    if (!source.shards().origin().digest.empty()) return true;
  }
  if constexpr (requires { wraps_files(source); }) return wraps_files(source);
  return false;
}

using TensorVisitor = c10::function_ref<void(const at::Tensor&)>;

/// Visits those rows of each tensor of a dataset that is in memory, which has a friend `visit_rows`. False
/// for any other.
template <class Source>
bool visit_if_in_memory(const Source& source, Range rows, TensorVisitor visit) {
  if constexpr (requires { visit_rows(source, rows, visit); }) return visit_rows(source, rows, visit);
  return false;
}

template <class Source>
DataSummary summarise(const Source& source) {
  if constexpr (HasShards<Source>) {
    const auto& origin = source.shards().origin();
    if (!origin.digest.empty()) return {origin.files, origin.digest, true};
  }
  if constexpr (HasDigest<Source>) return {.digest = source.digest(), .from_files = reads_files(source)};
  return {};
}

}  // namespace lockstep::detail
