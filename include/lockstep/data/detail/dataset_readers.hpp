// One function for each kind of dataset, so that a header-only program compiles only the readers that it can
// reach.
#pragma once

#include <lockstep/core/layout.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/data/options.hpp>
#include <lockstep/plan/shards.hpp>

#include <cstdint>
#include <memory>

namespace lockstep::detail {

/// For a run with no data: the indices are the positions.
std::unique_ptr<StepReader> make_position_reader(const Layout& layout, const ReadOptions& options);
std::unique_ptr<StepReader> make_dataset_reader(std::int64_t size, const Layout& layout,
                                                const ReadOptions& options);
std::unique_ptr<StepReader> make_shards_reader(std::int64_t size, const Shards& shards, const Layout& layout,
                                               const ReadOptions& options);

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/data/detail/dataset_readers_inl.hpp>
#endif
