#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

class InterruptWatch;
class StepFingerprint;
class ModelBuffers;
class StepState;
class TrainedModel;

/// The inside of a Run's step, whatever the type of its batches: it takes all the run's models through each
/// pass, and builds the step's record. A null `model` stands for the run's only one.
class RunStep {
 public:
  /// Those of this rank's k-th micro-batch in the step under way.
  using IndicesOf = std::function<std::vector<std::int64_t>(std::int64_t k)>;

  RunStep(const Group& group, const RunOptions& options);
  ~RunStep();

  const StepState& state() const { return *state_; }
  const StepShare& share() const { return share_; }
  const std::vector<std::shared_ptr<TrainedModel>>& trained_models() const { return trained_; }
  double seconds_waiting_for_data() const { return seconds_waiting_for_data_; }

  void add_trained(std::shared_ptr<TrainedModel> model);
  void add_untrained(const ModelRef& model);
  void note_parts();
  void enter_loop(IndicesOf indices_of);
  void leave_loop() noexcept;

  /// Times a wait for data, and names it in case it stalls.
  void wait_for_data(c10::function_ref<void()> wait);

  void begin(const StepShare& share);
  void require_complete() const;

  /// In the record, `step` and `samples` are not set, and `tokens` are those of this step alone.
  StepRecord end();

  void begin_pass();
  /// The next pass has the last one's generators.
  void repeat_pass();

  /// Calls `load(k)` for this rank's k-th micro-batch, which is the next. False if the pass is complete.
  bool next_micro_batch(c10::function_ref<void(std::int64_t)> load);

  /// However the loop over the micro-batches ended.
  void leave_pass() noexcept;

  std::int64_t micro_batch_index() const;
  std::vector<std::int64_t> indices() const;

  bool takes_fingerprints() const { return fingerprint_ != nullptr; }
  StepFingerprint& fingerprint() { return *fingerprint_; }
  /// A tensor of this rank's k-th micro-batch.
  void note_data(std::int64_t k, const at::Tensor& tensor);

  void backward(TrainedModel* model, Aggregation aggregation, const at::Tensor& loss, const Number& weight);
  void add_metric(std::string_view name, Aggregation aggregation, const Number& value, const Number& weight);
  void gather(std::string_view name, const at::Tensor& rows);
  StepTotals totals();
  void log(std::string_view name, double value);
  void request_skip();
  void request_stop();
  UpdateResult reduce(TrainedModel* model);
  UpdateResult update(TrainedModel* model);

  /// Why the first model did not get on in the last step.
  std::string cause_of_last_skip() const;

 private:
  TrainedModel& find(TrainedModel* model) const;
  /// Collective.
  std::string name_samples_of(std::int64_t micro_batch) const;
  void record_update(const TrainedModel& model, const UpdateResult& result);

  Group group_;
  const RunOptions& options_;
  std::unique_ptr<StepState> state_;
  std::unique_ptr<InterruptWatch> interrupts_;
  std::vector<std::shared_ptr<TrainedModel>> trained_;
  std::vector<std::unique_ptr<ModelBuffers>> untrained_;
  std::vector<ModelBuffers*> buffers_;  ///< Of both kinds of model.
  double seconds_waiting_for_data_ = 0;

  IndicesOf indices_of_;
  std::unique_ptr<StepFingerprint> fingerprint_;

  StepShare share_;
  StepRecord record_;
  Skip last_skip_ = Skip::none;           ///< Of the first model, in this step.
  std::int64_t begun_micro_batches_ = 0;  ///< On this rank, in this pass.
  std::optional<Autocast> autocast_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/run/detail/run_step_inl.hpp>
#endif
