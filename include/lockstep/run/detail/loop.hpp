#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/stopwatch.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/run/detail/run_state.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/detail/trainer.hpp>
#include <lockstep/train/update.hpp>

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>

namespace lockstep::detail {

class HostLoopWatch;
class InterruptWatch;
class Rescue;
class RunProfiler;
class RunReports;
class RunSaves;
class StepCounter;
class TrainedModel;

/// How a run with these options reads, given any checkpoint in its directory.
ReadOptions read_options_of_stored_run(const RunOptions& run);

/// What a Run does around its Trainer: the resume, reports, checkpoints and the decision to end.
class RunLoop {
 public:
  /// Collective.
  RunLoop(const Group& group, const RunOptions& options);
  ~RunLoop();

  const Group& group() const { return group_; }
  const RunOptions& options() const { return options_; }
  Trainer& trainer() { return trainer_; }
  RunSaves& saves() { return *saves_; }
  const Progress& progress() const { return state_.progress; }
  Ending ending() const { return ending_; }
  bool has_started() const { return order_.has_value(); }

  /// The step under way, or the last one.
  const StepShare& share() const;

  EpochTotals epoch_totals() const;

  /// Collective. The first call restores the newest checkpoint.
  void start(Feed& feed);

  ReadOptions read_options() const;

  /// Starts `feed` where the run stands.
  void start_reading(Feed& feed) const;

  /// Collective. Until the run has started, gives the models the checkpoint's state for as long as the result
  /// lives.
  std::shared_ptr<void> borrow_models();

  /// Collective.
  void enter_loop(Feed& feed);

  /// Collective, as a host asks for its next step.
  void before_next();

  /// Collective. Ends the step that is under way, if any. False at the end of the run.
  bool end_step();

  /// Gives the code between steps generators that a resume gives it too.
  void key_between_steps() const;

  /// Collective. Ends the step that is under way, if any, and begins the feed's next. False at the end.
  bool next_step();

  /// Collective, as the Trainer's are. A null `model` stands for the run's only one.
  UpdateResult reduce(TrainedModel* model);
  UpdateResult update(TrainedModel* model);

  /// Collective, unless an exception is leaving the loop. Saves the steps that are done. After `break`, one
  /// that has had an update is among them. After an exception or a failure, one rank saves alone.
  void leave_loop() noexcept;

  void request_checkpoint(std::optional<double> score);
  void finish();
  void print(std::string_view line);

 private:
  void restore(Feed& feed);

  /// A stored run goes on with the defaults that it was started with.
  void keep_defaults(const RunSettings& stored, Feed& feed);

  /// Collective. Readies this rank's requests for an update to carry.
  void before_update();

  /// Collective. Tells all ranks of those requests, where no update will.
  void share_requests();

  /// Collective. Finds out early whether a save would fail.
  void rehearse_save();

  /// Collective. Makes the run usable after a loop that was left within a step, or refuses on all ranks.
  void recover();

  /// Collective.
  void check_models();

  void count_step();
  void pass_over(const PlannedStep& step);

  Ending reason_to_end() const;

  /// Collective. Under `launch`, an interruption throws.
  void end(Ending reason);
  void report_end();

  /// Collective. The log goes to disk first, so that it holds every step that a resume will not repeat.
  void save();

  /// Collective, outside the loop.
  void save_now();

  const Group group_;
  RunOptions options_;
  bool coarse_blocks_ = false;
  Trainer trainer_;
  RunState state_;
  std::unique_ptr<StepCounter> counter_;
  std::unique_ptr<InterruptWatch> interrupts_;
  std::unique_ptr<RunSaves> saves_;
  std::unique_ptr<RunReports> reports_;
  std::unique_ptr<RunProfiler> profiler_;
  std::unique_ptr<HostLoopWatch> host_loop_;  ///< Null if the run saves nothing.
  std::unique_ptr<Rescue> rescue_;            ///< The same.
  std::optional<OrderIdentity> order_;        ///< Set once the run has started.

  Ending ending_ = Ending::none;
  int exceptions_at_entry_ = 0;
  std::int64_t steps_here_ = 0;  ///< The steps that this process has taken.
  bool warned_of_no_directory_ = false;
  bool has_rehearsed_ = false;
  bool follows_pause_ = false;  ///< True if an earlier loop was paused, so that this one does not train.

  double seconds_in_loops_ = 0;
  double seconds_saving_ = 0;
  std::optional<Stopwatch> loop_time_;
  std::shared_ptr<void> generators_claim_;  ///< Held in a loop.
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/run/detail/loop_inl.hpp>
#endif
