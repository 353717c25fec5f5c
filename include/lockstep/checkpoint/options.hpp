#pragma once

#include <lockstep/core/units.hpp>

#include <chrono>
#include <filesystem>
#include <optional>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// Which score is the best.
enum class KeepBest { none, lowest, highest };

struct CheckpointOptions {
  std::filesystem::path directory{};    ///< Empty: no checkpoints.
  std::optional<Amount> every{};        ///< How often Run saves.
  int keep = 3;                         ///< How many of the newest stay.
  KeepBest keep_best = KeepBest::none;  ///< The one with the best score stays too.
  bool background = false;              ///< A save returns once the state is copied.
  /// Settings that may differ from the checkpoint's, and objects that may be new, gone or of another shape.
  std::vector<std::string> allow_changes{};
  /// How long to wait for another job, which may still be dying, to let go of the directory.
  std::chrono::milliseconds lock_timeout = std::chrono::seconds(30);
};

/// Named values that are stored with a checkpoint and compared on resume.
struct RunSettings {
  std::vector<std::pair<std::string, std::string>> must_match{};   ///< A difference is an error.
  std::vector<std::pair<std::string, std::string>> affect_bits{};  ///< A difference is a warning.
};

}  // namespace lockstep
