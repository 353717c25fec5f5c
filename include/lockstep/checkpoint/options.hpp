#pragma once

#include <lockstep/core/better.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/units.hpp>

#include <chrono>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

struct CheckpointOptions {
  std::filesystem::path directory{};  ///< Empty: no checkpoints.
  std::optional<Amount> every{};      ///< How often Run saves.
  int keep = 3;                       ///< How many of the newest stay.
  std::optional<Better> keep_best{};  ///< The one with the best score stays too.
  bool background = false;            ///< A save returns once the state is copied.
  /// Settings that may differ from the checkpoint's, and objects that may be new, gone or of another shape.
  std::vector<std::string> allow_changes{};
  /// How long to wait for another job, which may still be dying, to let go of the directory. NFS keeps a
  /// dead host's lock for 90 s.
  std::chrono::milliseconds lock_timeout = std::chrono::minutes(2);
  /// A frozen parameter that is as the program made or loaded it is saved only as a digest. A resume then
  /// needs the same values in place.
  bool omit_frozen = false;
  /// A checkpoint of another run, or its directory for the newest, to start from while `directory` has none.
  /// It is only read.
  std::filesystem::path resume_from{};
};

/// Named values that are stored with a checkpoint and compared on resume.
struct RunSettings {
  detail::NamedTexts must_match{};   ///< A difference is an error.
  detail::NamedTexts affect_bits{};  ///< A difference is a warning.
  /// A difference is an error, but the name may be new or gone: for a setting that older checkpoints lack.
  detail::NamedTexts match_if_saved{};
  detail::NamedTexts may_change{};  ///< A difference takes effect, with a warning.
};

struct CheckpointInfo {
  std::filesystem::path path{};
  std::int64_t step = 0;
  std::optional<double> score{};
};

}  // namespace lockstep
