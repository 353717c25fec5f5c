#pragma once

#include <lockstep/checkpoint/options.hpp>
#include <lockstep/core/better.hpp>
#include <lockstep/core/error.hpp>

#include <filesystem>
#include <optional>
#include <vector>

namespace lockstep {

/// The checkpoints whose manifest is sound, oldest first. Does not read their tensors.
std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& directory);

/// The checkpoint that a resume would take. Throws if there are some, but none is valid.
std::optional<CheckpointInfo> newest_checkpoint(const std::filesystem::path& directory);

/// The valid checkpoint with the best score. Throws if some have a score, but none of those is valid.
std::optional<CheckpointInfo> best_checkpoint(const std::filesystem::path& directory, Better better);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/checkpoint/catalog_inl.hpp>
#endif
