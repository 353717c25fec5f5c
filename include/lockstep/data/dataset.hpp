#pragma once

#include <ATen/core/Generator.h>

#include <concepts>
#include <cstddef>
#include <cstdint>
#include <iterator>
#include <span>
#include <string>

namespace lockstep {
namespace detail {

using Indices = std::span<const std::int64_t>;

template <class T>
concept GetsRandomBatches = requires(T& dataset, Indices indices, std::span<at::Generator> generators) {
  dataset.get_batch(indices, generators);
};
template <class T>
concept GetsBatches = requires(T& dataset, Indices indices) { dataset.get_batch(indices); };
template <class T>
concept GetsRandomItems =
    requires(T& dataset, std::int64_t index, at::Generator& generator) { dataset.get(index, generator); };
template <class T>
concept HasGet = requires(T& dataset, std::int64_t index) { dataset.get(index); };
/// A container, such as a vector of items.
template <class T>
concept HasIndexing = requires(T& dataset, std::size_t index) {
  { dataset.begin() } -> std::random_access_iterator;
  dataset[index];
};
template <class T>
concept GetsItems = HasGet<T> || HasIndexing<T>;
/// What LibTorch's map() makes of a dataset.
template <class T>
concept GetsTorchBatches =
    requires(T& dataset, c10::ArrayRef<std::size_t> indices) { dataset.get_batch(indices); };

template <class T>
concept HasDigest = requires(const T& dataset) {
  { dataset.digest() } -> std::same_as<std::string>;
};

}  // namespace detail

/// Samples that can be read in any order: size() with get() or get_batch(), or a container such as a vector.
/// Workers call it at the same time.
template <class T>
concept Dataset = requires(T& dataset) { dataset.size(); } &&
                  (detail::GetsRandomBatches<T> || detail::GetsBatches<T> || detail::GetsRandomItems<T> ||
                   detail::GetsItems<T> || detail::GetsTorchBatches<T>);

}  // namespace lockstep
