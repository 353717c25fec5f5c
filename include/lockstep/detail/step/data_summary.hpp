#pragma once

#include <lockstep/detail/loading/dataset_traits.hpp>
#include <lockstep/detail/order/shard_ranges.hpp>

#include <string>

namespace lockstep::detail {

/// What a run says and compares of its data, besides their order. Each may be empty.
struct DataSummary {
  std::string files{};
  std::string digest{};
  bool from_files = false;  ///< Another digest is then an error, and else a warning.
};

template <class Source>
DataSummary summarise(const Source& source) {
  if constexpr (HasShards<Source>) {
    const auto& origin = source.shards().origin();
    if (!origin.digest.empty()) return {origin.files, origin.digest, true};
  }
  if constexpr (HasDigest<Source>) return {.digest = source.digest()};
  return {};
}

}  // namespace lockstep::detail
