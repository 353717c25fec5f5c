#pragma once

#include <lockstep/detail/loading/collation.hpp>

#include <vector>

namespace lockstep {

/// Joins items into a batch. Tensors are stacked, numbers and vectors of numbers become tensors, and strings
/// stay a vector. Pairs, tuples, maps, Examples and structs with fields() are joined member by member.
template <class Item>
auto collate(const std::vector<Item>& items) {
  return detail::collate_items(items);
}

}  // namespace lockstep
