#pragma once

#include <lockstep/checkpoint/detail/saved_objects.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <cstdint>
#include <optional>
#include <utility>

namespace lockstep::detail {

/// A host that advances its saved state before it asks for a step does so again after a resume. A checkpoint
/// that `next()` wrote would then be advanced twice. This finds such a host, and has it call `end_step()`.
class HostLoopWatch {
 public:
  /// Make it just after the resume.
  HostLoopWatch(Group group, const SavedObjects& objects)
      : group_(std::move(group)), objects_(objects), checksum_(objects.checksum_of_objects()) {}

  void note_update() {
    if (stage_ == Stage::first_step) checksum_ = objects_.checksum_of_objects();
  }

  /// Collective, as `next()` begins.
  void before_next(bool step_is_open) {
    if (stage_ == Stage::before_first_step) {
      stage_ = has_changed() ? Stage::first_step : Stage::sound;
    } else if (stage_ == Stage::first_step) {
      // With no change since the update, the first one was only the program's setting up.
      stage_ = step_is_open && !has_changed() ? Stage::sound : Stage::advances;
    }
    require<UsageError>(
        stage_ != Stage::advances || !step_is_open,
        "Run: the program changes saved state before it calls next(), so a checkpoint that next() wrote "
        "would resume ahead of the run; call end_step() right after the update");
  }

 private:
  enum class Stage { before_first_step, first_step, advances, sound };

  bool has_changed() const {
    return group_.all_reduce(objects_.checksum_of_objects() != checksum_, Reduce::max);
  }

  Group group_;
  const SavedObjects& objects_;
  std::uint32_t checksum_;
  Stage stage_ = Stage::before_first_step;
};

}  // namespace lockstep::detail
