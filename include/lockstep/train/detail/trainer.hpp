#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/detail/profile_span.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/detail/update_settings.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

class ControlCollective;
class Feed;
class ModelBuffers;
class Scheduler;
class StepFingerprint;
class StepState;
class TrainedModel;

using NamedModels = std::vector<std::pair<std::string, ModelRef>>;

/// Takes a loop's models through each step: its passes, their micro-batches, and the updates. `Run` and
/// `DataParallel` both train through this. Calls come in the order of their declarations.
class Trainer {
 public:
  /// Collective.
  Trainer(const Group& group, const UpdateSettings& settings);
  ~Trainer();

  /// Collective. Gives every rank the main rank's weights. `optimizers` and `make_scheduler` may be null.
  std::shared_ptr<TrainedModel> add_trained(const std::string& name, const ModelRef& model,
                                            const UpdateOptions& options, const Optimizers* optimizers,
                                            c10::function_ref<std::shared_ptr<Scheduler>()> make_scheduler);

  /// Collective. The same for a model that only runs forward, whose buffers then follow the updates of the
  /// others.
  void add_untrained(const std::string& name, const ModelRef& model);

  /// With a `feed`, passes load their micro-batches from it.
  void enter_loop(Feed* feed);

  /// The feed's next step.
  std::optional<StepShare> read_step();

  void begin_step(const StepInfo& step);

  /// Gives the next pass the generator keys of the last.
  void repeat_pass();

  void begin_pass();

  /// Ends the micro-batch under way, if any, then loads the next and keys the generators for it. False if
  /// this rank has no more.
  bool next_micro_batch();

  /// The micro-batch under way, counted over all ranks. `call` is for the message if there is none.
  std::int64_t micro_batch(std::string_view call) const;

  /// The indices of that micro-batch's samples in the feed.
  std::vector<std::int64_t> indices() const;

  void backward(TrainedModel& model, Aggregation aggregation, const at::Tensor& loss, const Number& weight);
  void add_metric(std::string_view name, Aggregation aggregation, const Number& value, const Number& weight);
  void gather(std::string_view name, const at::Tensor& rows);

  /// Completes the pass. Micro-batches that were not reached count as having no gradient.
  void end_pass();

  /// Closes the scope of a pass, and drops the pass unless `end_pass` has completed it.
  void leave_pass() noexcept;

  /// Collective.
  StepTotals totals();

  void log(std::string_view name, double value);
  void request_skip();
  void request_stop();

  /// Collective. Puts the gradients of the mean loss on the parameters, unclipped. A second call changes
  /// nothing.
  UpdateResult reduce(TrainedModel& model);

  /// Collective. Reduces and clips; then steps the optimizers and the schedule, and keeps the pass's buffers.
  UpdateResult update(TrainedModel& model);

  /// Throws unless the step had an update, and has nothing left that an update would take.
  void require_complete_step() const;

  void leave_loop() noexcept;

  StepState& state() const { return *state_; }
  std::weak_ptr<const StepState> watch_state() const { return state_; }
  const NamedModels& models() const { return models_; }
  const std::vector<std::shared_ptr<TrainedModel>>& trained() const { return trained_; }

  /// Checks that `model` is one of this trainer's. Null stands for its only one.
  TrainedModel& find(TrainedModel* model) const;

  /// Null unless the settings ask for fingerprints.
  const StepFingerprint* fingerprint() const { return fingerprint_.get(); }

  double seconds_waiting_for_data() const { return seconds_waiting_for_data_; }
  double seconds_in_reductions() const { return seconds_in_reductions_; }

 private:
  void load(std::int64_t micro_batch);

  /// Warns once, at the second step in a row that is too small: the last step of an epoch often is.
  void warn_of_idle_ranks(const StepInfo& step);

  /// Collective. Sums the model's gradients over the ranks, and decides whether its update is applied.
  UpdateResult sum_and_judge(TrainedModel& model);

  /// Collective. For a message: the first micro-batch whose loss is not finite, if any, with its samples.
  std::string find_non_finite(const ControlTotals& totals) const;

  Group group_;
  UpdateSettings settings_;
  std::shared_ptr<StepState> state_;
  std::unique_ptr<ControlCollective> control_;
  std::unique_ptr<StepFingerprint> fingerprint_;

  NamedModels models_;
  std::vector<std::shared_ptr<TrainedModel>> trained_;
  std::vector<std::unique_ptr<ModelBuffers>> untrained_;
  std::vector<ModelBuffers*> buffers_;  ///< The buffers of every model, trained or not.

  Feed* feed_ = nullptr;
  std::int64_t next_micro_batch_ = 0;
  bool pass_had_backward_ = false;
  bool last_step_was_small_ = false;
  bool warned_of_idle_ranks_ = false;
  std::optional<Autocast> autocast_;
  ProfileSpan forward_;  ///< From the start of a micro-batch to its first backward.
  double seconds_waiting_for_data_ = 0;
  double seconds_in_reductions_ = 0;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/train/detail/trainer_inl.hpp>
#endif
