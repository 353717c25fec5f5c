#pragma once

#include <lockstep/data/dataset.hpp>
#include <lockstep/plan/options.hpp>

#include <cstdint>

namespace lockstep {

/// What a run, a loader or an evaluation takes its samples from.
template <class T>
concept DataSource = Dataset<T> || StreamSource<T>;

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
