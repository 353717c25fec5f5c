#pragma once

#include <lockstep/checkpoint/detail/checkpoints.hpp>
#include <lockstep/checkpoint/detail/saved_objects.hpp>
#include <lockstep/comm/detail/activity.hpp>
#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/group_state.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/run/detail/reports.hpp>
#include <lockstep/run/detail/run_state.hpp>
#include <lockstep/run/detail/saves.hpp>
#include <lockstep/run/detail/step_mark.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/detail/trainer.hpp>

#include <c10/util/FunctionRef.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <ctime>
#include <exception>
#include <functional>
#include <optional>
#include <string>
#include <utility>

namespace lockstep::detail {

/// Limits a task that is done once a step to a twentieth of the time, unless it is brief.
class TimeAllowance {
 public:
  using Seconds = std::chrono::duration<double>;

  /// Does `task` and returns true, if the time that has passed allows it.
  bool spend(Seconds passed, c10::function_ref<void()> task) {
    left_ = std::min<Seconds>(left_ + passed / 20, most);
    if (left_.count() < 0) return false;
    const auto before = processor_time();
    task();
    if (const auto cost = processor_time() - before; cost > brief) left_ -= cost;
    return true;
  }

 private:
  static constexpr Seconds most{2}, brief{0.002};

  /// Unlike the clock, this does not count the time that other processes take on a crowded machine.
  static Seconds processor_time() {
    timespec now{};
    ::clock_gettime(CLOCK_THREAD_CPUTIME_ID, &now);
    return std::chrono::seconds(now.tv_sec) + std::chrono::nanoseconds(now.tv_nsec);
  }

  Seconds left_ = most;
};

/// Saves the last whole step when a run's loop fails, from one rank and with no collective. What it saves is
/// what an ordinary checkpoint of that step would hold, or else it saves nothing.
class Rescue {
 public:
  /// Make it after the resume.
  Rescue(Group group, Trainer& trainer, RunSaves& saves, RunReports& reports, RunState& state)
      : group_(std::move(group)),
        trainer_(trainer),
        saves_(saves),
        reports_(reports),
        state_(state),
        first_step_(state.progress.steps) {
    if (trainer.state().has_parts() || saves.objects().has_distributed_state()) {
      obstacle_ =
          trainer.state().has_parts() ? "the run has parts" : "each rank has only a shard of the optimizer";
    } else {
      mark_.emplace(trainer, saves.objects(), state);
    }
  }

  /// Call as a loop begins, and whenever a step has ended.
  void note_step(bool has_trained) {
    if (!mark_) return;
    const auto now = std::chrono::steady_clock::now();
    const auto passed = has_trained ? now - noted_at_ : std::chrono::seconds(0);
    noted_at_ = now;
    state_of(group_).activity->step_time = std::chrono::duration_cast<std::chrono::milliseconds>(passed);
    obstacle_ = "keeping track of its weights and added objects in every step would take over 5% of the time";
    trainer_.state().set_own_checksum(0);
    try {
      allowance_.spend(passed, [&] {
        state_.skip_requested = trainer_.state().skip_requested();
        score_ = saves_.score();
        mark_->take();
        if (group_.size() > 1) {
          trainer_.state().set_own_checksum(mark_->checksum());
          is_sound_ = step_channel(group_).fence(group_.device());
        }
        obstacle_.clear();
      });
    } catch (const std::exception& error) {
      obstacle_ = message_of(error);
    }
  }

  /// Call once the loop has been left. Says what it has saved, or where the run will go back to.
  void attempt() noexcept {
    if (state_.progress.steps == first_step_ || !is_candidate()) return;
    try {
      const ExitDelay delay(*state_of(group_).activity);
      auto turn = saves_.checkpoints().wait_for_rescue();
      if (turn.newest() >= state_.progress.steps) return;
      try {
        save(turn);
        note("Run: step {} is saved, and the next start goes on from there", mark_->step());
      } catch (const std::exception& error) {
        const auto back = describe(turn.newest());
        if (turn.is_first_to_tell(back))
          note("Run: step {} cannot be saved, so the run will go back to {}: {}", state_.progress.steps, back,
               message_of(error));
      }
    } catch (const std::exception& error) {
      note("Run: rank {} cannot save step {}, so unless another does, the run will go back to {}: {}",
           group_.rank(), state_.progress.steps, describe(saves_.saved_step().value_or(first_step_)),
           message_of(error));
    }
  }

 private:
  static std::string describe(std::int64_t step) {
    return step > 0 ? fmt::format("step {}", step) : "its start";
  }

  /// While the job is sound, the exception may be caught, and the main rank goes on using the directory. A
  /// few ranks and one on each host are enough to wait for it.
  bool is_candidate() const {
    return group_.is_main() ||
           (step_channel(group_).has_failed() && (group_.rank() < 4 || group_.local_rank() == 0));
  }

  void save(const RescueTurn& turn) {
    require(obstacle_.empty(), "{}", obstacle_);
    require(!trainer_.state().has_begun_update(), "step {} had begun to change the weights",
            trainer_.state().info().number);
    require(!state_of(group_).replicas_differ, "the ranks' weights or optimizers differed");
    require(!trainer_.state().own_states_differ() && !saves_.checkpoints().has_unequal_objects(),
            "an added object or a module's mode differs between the ranks");
    require(!is_sound_ || is_sound_(), "its last collectives may have been aborted");
    saves_.require_held_models();
    saves_.require_same_weights();
    const auto lost = mark_->find_lost();
    require(!lost, "the program has changed {} since", lost.value_or(""));
    for (const auto& [name, model] : trainer_.models())
      require(has_finite_parameters(*model), "the weights of {} are not finite", name);
    require(turn.newest() < mark_->step(), "it was passed over");
    reports_.flush();
    const bool is_stuck = std::ranges::any_of(trainer_.trained(), &TrainedModel::is_stuck);
    mark_->go_back_for([&] {
      saves_.checkpoints().rescue(turn, {.step = mark_->step(),
                                         .score = score_,
                                         .diverged = is_stuck,
                                         .reports = reports_.kept_after(turn.newest())});
    });
  }

  Group group_;
  Trainer& trainer_;
  RunSaves& saves_;
  RunReports& reports_;
  RunState& state_;
  std::int64_t first_step_;
  std::optional<StepMark> mark_;
  TimeAllowance allowance_;
  std::chrono::steady_clock::time_point noted_at_;
  std::string obstacle_;  ///< Why there is no mark of the latest step, if there is none.
  std::optional<double> score_;
  std::function<bool()> is_sound_;
};

}  // namespace lockstep::detail
