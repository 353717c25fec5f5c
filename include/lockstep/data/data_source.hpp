#pragma once

#include <lockstep/data/dataset.hpp>
#include <lockstep/plan/options.hpp>

#include <cstdint>

namespace lockstep {

/// What a run, a loader or an evaluation takes its samples from.
template <class T>
concept DataSource = Dataset<T> || StreamSource<T>;

namespace detail {

template <class T>
concept TorchDataLoader = requires(T& loader) { loader.options().batch_size; } ||
                          requires(T& loader) { loader->options().batch_size; };

template <class T>
consteval bool explain_no_source() {
  constexpr bool is_tensor = requires(T& tensor) { tensor.requires_grad(); };
  static_assert(!TorchDataLoader<T>,
                "lockstep batches the samples itself, so give it the dataset in place of the DataLoader");
  static_assert(!is_tensor,
                "a tensor is no dataset; wrap it, as in lockstep::InMemory(std::pair(inputs, targets))");
  static_assert(TorchDataLoader<T> || is_tensor,
                "this is no dataset or stream; give it size() and get(index), or next(), or wrap tensors in "
                "lockstep::InMemory");
  return false;
}

/// DataSource, but any other type is an error that gives the remedy.
template <class T>
concept RequiredSource = DataSource<T> || explain_no_source<T>();

}  // namespace detail

/// A micro-batch of a run that has no dataset.
struct Positions {
  std::int64_t first = 0;
  std::int64_t size = 0;

  void fields(auto&& field) {
    field("first", first);
    field("size", size);
  }
};

}  // namespace lockstep
