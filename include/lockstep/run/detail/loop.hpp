#pragma once

#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/stopwatch.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/saveable.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/run/detail/run_state.hpp>
#include <lockstep/run/detail/run_step.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/update.hpp>

#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

class AnyScheduler;
class RunReports;
class RunSaves;
class TrainedModel;

/// What a Run does between steps: the resume, reports, checkpoints and the decision to end.
class RunLoop {
 public:
  RunLoop(const Group& group, const RunOptions& options);
  ~RunLoop();

  const Group& group() const { return group_; }
  const RunOptions& options() const { return options_; }
  const std::vector<ModelRef>& models() const { return models_; }
  const Progress& progress() const { return state_.progress; }
  Ending ending() const { return ending_; }
  bool has_started() const { return data_.has_value(); }
  RunStep& step() { return step_; }

  /// Collective.
  std::shared_ptr<TrainedModel> attach(const std::string& name, const ModelRef& model,
                                       const Optimizers& optimizers, const UpdateOptions& update,
                                       c10::function_ref<std::shared_ptr<AnyScheduler>()> make_scheduler);

  /// Collective.
  void add_model(const std::string& name, const ModelRef& model);

  template <Saveable T>
  void add_object(const std::string& name, T& object) {
    require_not_started(name);
    checkpointer().add(name, object);
  }

  /// Collective.
  void prepare_for_parts(const std::string& name, std::int64_t count);

  /// Collective. Calls `make` for each index of this rank's share, and returns the first. Keeps `parts`
  /// alive.
  std::int64_t make_parts(const std::string& name, std::int64_t count, std::shared_ptr<void> parts,
                          c10::function_ref<void(std::int64_t)> make);
  StateRegistry& registry();
  void require_end_without_data() const;

  /// Collective. The first call restores the newest checkpoint.
  void start(const StepOrder& order, c10::function_ref<DataSummary()> summarise_data);

  void enter_loop(RunStep::IndicesOf indices_of);
  /// Any thread may call this.
  bool passes_over(std::int64_t step) const;

  /// Collective. Ends the step that is under way, if any. False at the end of the run.
  bool end_step();

  /// Collective. Ends the step that is under way, if any, and begins the one that `read` gives. False at the
  /// end.
  bool next_step(c10::function_ref<std::optional<StepShare>()> read);

  /// After `break`, a step that has had an update counts, so that a later loop does not repeat it. Collective
  /// if a checkpoint was requested.
  void leave_loop() noexcept;

  /// After `leave_loop`, for a host whose own loop may end before the run does.
  void warn_of_unsaved_steps() const;

  void request_checkpoint(std::optional<double> score);
  void finish();
  void print(std::string_view line);

 private:
  void require_not_started(std::string_view name) const;
  Checkpointer& checkpointer();
  void restore(const StepOrder& order, const DataSummary& data);

  /// Collective. Makes the run usable after a loop that was left within a step, or refuses on all ranks.
  void recover();

  /// Collective.
  void check_models();

  /// Collective. Saves, and then throws.
  [[noreturn]] void give_up();
  std::int64_t measure(Unit unit) const;
  void count_step();
  void pass_over(const PlannedStep& step);
  /// Takes a step's samples and tokens into the run's progress.
  void advance(const PlannedStep& step, std::int64_t tokens);
  Ending reason_to_end() const;

  /// Collective.
  void end(Ending reason);

  /// The log goes to disk first, so that it holds every step that a resume will not repeat.
  void save();

  /// Collective, outside the loop.
  void save_now();

  const Group group_;
  const RunOptions options_;
  RunStep step_;
  RunState state_;
  std::vector<std::shared_ptr<void>> parts_;
  std::unique_ptr<RunSaves> saves_;
  std::unique_ptr<RunReports> reports_;
  std::vector<ModelRef> models_;
  std::vector<std::pair<std::string, ModelRef>> named_models_;
  std::optional<NamedTexts> data_;  ///< Set once the run has started.

  Ending ending_ = Ending::none;
  int exceptions_at_entry_ = 0;

  std::int64_t steps_here_ = 0;      ///< Those that this process has taken.
  std::int64_t length_before_ = 0;   ///< How much of its length the run had before this step.
  std::int64_t periods_before_ = 0;  ///< Whole periods of `checkpoints.every` before this step.
  bool warned_of_no_directory_ = false;

  double seconds_in_loops_ = 0;
  double seconds_saving_ = 0;
  std::optional<Stopwatch> loop_time_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/run/detail/loop_inl.hpp>
#endif
