#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/data/batch_options.hpp>
#include <lockstep/data/loader_options.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/order/dataset_reader.hpp>
#include <lockstep/detail/order/index_reader.hpp>
#include <lockstep/detail/order/rank_files_reader.hpp>
#include <lockstep/plan/shards.hpp>

#include <cstdint>
#include <memory>
#include <optional>

namespace lockstep::detail {

LOCKSTEP_INLINE DatasetReader make_position_reader(const Layout& layout, const BatchOptions& options) {
  return std::make_unique<IndexReader>(std::nullopt, nullptr, layout, options);
}

LOCKSTEP_INLINE DatasetReader make_dataset_reader(std::int64_t size, const Layout& layout,
                                                  const BatchOptions& options) {
  require(options.loader.reading != Reading::per_rank,
          "Loader: Reading::per_rank shares out files; give the dataset a shards(), or use Reading::global");
  return std::make_unique<IndexReader>(size, nullptr, layout, options);
}

LOCKSTEP_INLINE DatasetReader make_shards_reader(std::int64_t size, const Shards& shards,
                                                 const Layout& layout, const BatchOptions& options) {
  require(shards.total() == size,
          "Loader: the dataset's size() is {}, but its shards hold {}; make them agree", size,
          shards.total());
  if (options.loader.reading == Reading::per_rank)
    return std::make_unique<RankFilesReader>(shards, layout, options);
  return std::make_unique<IndexReader>(size, &shards, layout, options);
}

}  // namespace lockstep::detail
