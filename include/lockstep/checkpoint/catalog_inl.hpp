#pragma once

#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/options.hpp>
#include <lockstep/core/better.hpp>
#include <lockstep/core/detail/require.hpp>

#include <algorithm>
#include <filesystem>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE std::vector<CheckpointInfo> list_checkpoints(const std::filesystem::path& directory) {
  std::vector<CheckpointInfo> checkpoints;
  for (const auto& folder : detail::checkpoint_folders(directory)) {
    if (!checkpoints.empty() && checkpoints.back().step == folder.step) continue;
    if (auto checkpoint = detail::describe_checkpoint(folder)) checkpoints.push_back(std::move(*checkpoint));
  }
  std::reverse(checkpoints.begin(), checkpoints.end());
  return checkpoints;
}

LOCKSTEP_INLINE std::optional<CheckpointInfo> newest_checkpoint(const std::filesystem::path& directory) {
  return detail::first_valid_checkpoint(detail::checkpoint_folders(directory), detail::verify_checkpoint);
}

LOCKSTEP_INLINE std::optional<CheckpointInfo> best_checkpoint(const std::filesystem::path& directory,
                                                              Better better) {
  std::vector<detail::CheckpointFolder> candidates;
  for (const auto& checkpoint : detail::ranked_by_score(list_checkpoints(directory), better)) {
    candidates.push_back({checkpoint.path, checkpoint.step});
  }
  return detail::first_valid_checkpoint(candidates, detail::verify_checkpoint);
}

}  // namespace lockstep
