#pragma once

#include <lockstep/detail/loading/dataset_traits.hpp>

namespace lockstep {

/// Samples that can be read in any order: size() with get() or get_batch(), or a container such as a vector.
/// Workers call it at the same time.
template <class T>
concept Dataset = requires(T& dataset) { dataset.size(); } &&
                  (detail::GetsRandomBatches<T> || detail::GetsBatches<T> || detail::GetsRandomItems<T> ||
                   detail::GetsItems<T> || detail::GetsTorchBatches<T>);

}  // namespace lockstep
