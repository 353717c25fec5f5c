#pragma once

#include <cmath>
#include <cstdint>

namespace lockstep::detail {

/// What a checkpoint keeps of a dataset's values, to know them again. All is 0 if nothing is known.
struct DataContents {
  std::uint64_t checksum = 0;
  std::uint64_t exact_checksum = 0;  ///< Of the shapes, and of the values that no machine rounds.
  /// The others' sum under fixed random weights, which rounding barely moves, and the square of how far it
  /// may.
  double projection = 0;
  double squared_tolerance = 0;

  void fields(auto&& field) {
    field("checksum", checksum);
    field("exact_checksum", exact_checksum);
    field("projection", projection);
    field("squared_tolerance", squared_tolerance);
  }

  bool is_known() const { return checksum != 0; }

  bool differs_only_by_rounding(const DataContents& other) const {
    return exact_checksum == other.exact_checksum &&
           std::pow(projection - other.projection, 2) <= squared_tolerance;
  }
};

}  // namespace lockstep::detail
