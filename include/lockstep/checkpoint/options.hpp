#pragma once

#include <lockstep/core/better.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/units.hpp>

#include <chrono>
#include <concepts>
#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// How often to save: after an amount of training, as `steps(500)`, or after a time, as `5min`.
struct SaveInterval : std::optional<Amount> {
  SaveInterval() = default;
  template <std::convertible_to<std::optional<Amount>> Training>
  SaveInterval(const Training& amount) : std::optional<Amount>(amount) {}
  template <class Rep, class Period>
  SaveInterval(std::chrono::duration<Rep, Period> duration) : time(duration) {}

  /// Wall-clock time from the end of one save to the next.
  std::optional<std::chrono::duration<double>> time{};
};

struct CheckpointOptions {
  std::filesystem::path directory{};  ///< Empty: no checkpoints.
  /// Left out: every 10 minutes, or more rarely if saving would take over 5% of the time.
  SaveInterval every{};
  int keep = 3;  ///< How many of the newest stay.
  /// The one with the best score stays too. Left out, those with the lowest and the highest do.
  std::optional<Better> keep_best{};
  bool background = false;  ///< A save returns once the state is copied.
  /// A resume refuses every difference from the checkpoint that is not named here: a setting, or an object
  /// that is new, gone or of another shape.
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
  /// An empty `directory` is meant, as where the program's user chooses: `every` and `checkpoint()` then do
  /// nothing.
  bool optional = false;
};

/// Named values that are stored with a checkpoint and compared at a resume.
struct RunSettings {
  /// A difference is refused unless `allow_changes` names it. So is a name that is new or gone.
  detail::NamedTexts must_match{};
  /// What a machine brings, and only rounds differently. A difference gets a notice.
  detail::NamedTexts affect_bits{};
  /// As `must_match`, but the name may be new or gone: for a setting that older checkpoints lack.
  detail::NamedTexts match_if_saved{};
  /// As if `allow_changes` always named these.
  detail::NamedTexts may_change{};
};

struct CheckpointInfo {
  std::filesystem::path path{};
  std::int64_t step = 0;
  std::optional<double> score{};
};

}  // namespace lockstep
