#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/stopwatch.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/run/detail/run_step.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/detail/model_buffers.hpp>
#include <lockstep/train/detail/step_fingerprint.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <fmt/format.h>

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// This rank's reasons to interrupt a run: its time limit, and signals while a loop runs.
class InterruptWatch {
 public:
  InterruptWatch(StopOptions options, bool host_keeps_signals) : options_(std::move(options)) {
    if (host_keeps_signals && options_.signals == StopOptions().signals) options_.signals.clear();
  }

  void catch_signals() { signals_.emplace(options_.signals); }
  void release_signals() noexcept { signals_.reset(); }

  bool is_due() const {
    const bool late =
        options_.time_limit && std::chrono::steady_clock::now() - start_ >= *options_.time_limit;
    return late || (signals_ && signals_->received() != 0);
  }

 private:
  StopOptions options_;
  std::chrono::steady_clock::time_point start_ = std::chrono::steady_clock::now();
  std::optional<SignalWatch> signals_;
};

LOCKSTEP_INLINE RunStep::RunStep(const Group& group, const RunOptions& options)
    : group_(group),
      options_(options),
      state_(std::make_unique<StepState>(group, options.seed)),
      interrupts_(std::make_unique<InterruptWatch>(options.stop, state_of(group).host_keeps_signals)) {
  state_->name_samples_with([this](std::int64_t micro_batch) { return name_samples_of(micro_batch); });
  if (!options.fingerprints.empty()) fingerprint_ = std::make_unique<StepFingerprint>(group);
}

LOCKSTEP_INLINE RunStep::~RunStep() = default;

LOCKSTEP_INLINE void RunStep::add_trained(std::shared_ptr<TrainedModel> model) {
  trained_.push_back(std::move(model));
  if (fingerprint_)
    trained_.back()->show_sums_to(std::bind_front(&StepFingerprint::add_update, fingerprint_.get()));
  for (const auto& trained : trained_) trained->isolate(trained_.size() > 1);
  buffers_.push_back(&trained_.back()->buffers());
}

LOCKSTEP_INLINE void RunStep::add_untrained(const ModelRef& model) {
  buffers_.push_back(untrained_.emplace_back(std::make_unique<ModelBuffers>(group_, model)).get());
}

LOCKSTEP_INLINE void RunStep::enter_loop(IndicesOf indices_of) {
  state_->require_outside_loop();
  state_->require_not_broken();
  // With parts, a step that is left early is never taken again, so nothing would complete buckets that only
  // some ranks had sent. The group would be of no use to the next Run.
  if (state_->has_parts()) {
    for (const auto& model : trained_) model->forgo_overlap();
  }
  interrupts_->catch_signals();
  state_->enter_loop();
  indices_of_ = std::move(indices_of);
}

LOCKSTEP_INLINE void RunStep::leave_loop() noexcept {
  interrupts_->release_signals();
  state_->leave_loop();
}

LOCKSTEP_INLINE void RunStep::wait_for_data(c10::function_ref<void()> wait) {
  const Stopwatch stopwatch(seconds_waiting_for_data_);
  const ActivityScope activity(group_, "the data loader");
  wait();
}

LOCKSTEP_INLINE void RunStep::begin(const StepShare& share) {
  share_ = share;
  record_ = {.global_batch = share.plan.size, .epoch = share.plan.before.epoch};
  StepInfo info{
      .number = share.plan.after.steps, .micro_batches = share.micro_batches, .samples = share.plan.size};
  if (options_.tokens_per_sample) info.tokens = info.samples * *options_.tokens_per_sample;
  last_skip_ = Skip::none;
  for (const auto& model : trained_) model->begin_step();
  if (fingerprint_) fingerprint_->begin_step();
  state_->begin_step(info);
}

LOCKSTEP_INLINE void RunStep::require_complete() const {
  state_->require_complete();
  for (const auto& model : trained_) {
    require<UsageError>(!model->has_gradients(),
                        "Run: step {} ended with gradients of {} unused; call step.update() for it",
                        state_->info().number, model->name());
  }
}

LOCKSTEP_INLINE StepRecord RunStep::end() {
  state_->end_step();
  if (share_.left_unused > 0) log("left_unused", static_cast<double>(share_.left_unused));
  auto record = record_;
  record.metrics = state_->logged();
  return record;
}

LOCKSTEP_INLINE void RunStep::begin_pass() {
  state_->begin_pass();
  begun_micro_batches_ = 0;
  try {
    for (auto* buffers : buffers_) buffers->begin_pass();
  } catch (...) {
    state_->end_pass(false);
    throw;
  }
  if (options_.precision != Precision::fp32) autocast_.emplace(group_.device(), options_.precision);
}

LOCKSTEP_INLINE bool RunStep::next_micro_batch(c10::function_ref<void(std::int64_t)> load) {
  const auto local = begun_micro_batches_++;
  if (local > 0) {
    for (auto* buffers : buffers_) buffers->end_micro_batch(share_.own.begin + local == 1);
  }
  if (local == share_.local_micro_batches) {
    for (const auto& model : trained_) model->end_pass();
    state_->end_pass(true);
    return false;
  }
  if (fingerprint_) fingerprint_->begin_micro_batch(share_.own.begin + local, indices_of_(local));
  wait_for_data([&] { load(local); });
  state_->begin_micro_batch(share_.own.begin + local);
  return true;
}

LOCKSTEP_INLINE void RunStep::leave_pass() noexcept {
  autocast_.reset();
  if (state_->phase() != Phase::in_pass) return;
  ignoring_device_errors([&] { state_->end_pass(false); });
  ignoring_device_errors([&] {
    for (auto* buffers : buffers_) buffers->put_back();
  });
}

LOCKSTEP_INLINE std::int64_t RunStep::micro_batch_index() const {
  return state_->micro_batch("micro_batch_index");
}

LOCKSTEP_INLINE std::vector<std::int64_t> RunStep::indices() const {
  return indices_of_(state_->micro_batch("indices") - share_.own.begin);
}

LOCKSTEP_INLINE void RunStep::note_data(std::int64_t k, const at::Tensor& tensor) {
  fingerprint_->add_data(share_.own.begin + k, tensor);
}

LOCKSTEP_INLINE std::string RunStep::name_samples_of(std::int64_t micro_batch) const {
  const auto own = share_.own.contains(micro_batch) ? indices_of_(micro_batch - share_.own.begin)
                                                    : std::vector<std::int64_t>();
  for (const auto& indices : group_.all_gather(own)) {
    if (!indices.empty()) return name_samples(indices);
  }
  return {};
}

LOCKSTEP_INLINE void RunStep::backward(TrainedModel* model, Aggregation aggregation, const at::Tensor& loss,
                                       const Number& weight) {
  std::optional<Autocast> no_autocast;
  if (autocast_) no_autocast.emplace(group_.device(), Precision::fp32);
  find(model).backward(*state_, aggregation, loss, weight);
}

LOCKSTEP_INLINE void RunStep::add_metric(std::string_view name, Aggregation aggregation, const Number& value,
                                         const Number& weight) {
  state_->add_metric(name, aggregation, value, weight);
}

LOCKSTEP_INLINE void RunStep::repeat_pass() { state_->repeat_pass(); }

LOCKSTEP_INLINE void RunStep::note_parts() { state_->note_parts(); }

LOCKSTEP_INLINE void RunStep::gather(std::string_view name, const at::Tensor& rows) {
  state_->gather(name, rows);
}

LOCKSTEP_INLINE StepTotals RunStep::totals() { return state_->totals(); }

LOCKSTEP_INLINE void RunStep::log(std::string_view name, double value) { state_->log(name, value); }

LOCKSTEP_INLINE void RunStep::request_skip() { state_->request_skip(); }

LOCKSTEP_INLINE void RunStep::request_stop() { state_->request_stop(); }

LOCKSTEP_INLINE UpdateResult RunStep::reduce(TrainedModel* model) {
  if (interrupts_->is_due()) state_->request_interrupt();
  return find(model).reduce(*state_);
}

LOCKSTEP_INLINE UpdateResult RunStep::update(TrainedModel* model) {
  auto& trained = find(model);
  if (interrupts_->is_due()) state_->request_interrupt();
  auto result = trained.update(*state_);
  const ActivityScope activity(group_, update_activity);
  for (auto* buffers : buffers_)
    buffers->follow(StepChains(share_.micro_batches, options_.max_ranks).rank_of(0, group_.size()),
                    result.applied());
  record_update(trained, result);
  return result;
}

LOCKSTEP_INLINE std::string RunStep::cause_of_last_skip() const {
  constexpr const char* causes[] = {"was not updated, or not first", "had no backward with any weight",
                                    "had a loss or gradient that was not finite",
                                    "was skipped by skip_update()", "had a backward that threw"};
  return fmt::format("in the last, {} {}", trained_.front()->name(), causes[static_cast<int>(last_skip_)]);
}

LOCKSTEP_INLINE TrainedModel& RunStep::find(TrainedModel* model) const {
  if (model == nullptr) {
    require<UsageError>(
        trained_.size() == 1,
        "Run: it has {} models; give backward, reduce and update the handle that attach returned",
        trained_.size());
    return *trained_.front();
  }
  require<UsageError>(std::ranges::any_of(trained_, [&](const auto& own) { return own.get() == model; }),
                      "Run: {} is attached to another run; attach it to this one", model->name());
  return *model;
}

LOCKSTEP_INLINE void RunStep::record_update(const TrainedModel& model, const UpdateResult& result) {
  if (state_->updates() == 1) {
    record_.loss = result.loss;
    record_.lr = result.lr;
    record_.tokens = TrainedModel::tokens_of(state_->info(), result);
  }
  if (&model == trained_.front().get()) last_skip_ = result.skip;
  const bool several = trained_.size() > 1;
  if (several) {
    log(model.name() + "/loss", result.loss);
    log(model.name() + "/lr", result.lr);
  }
  if (!result.applied()) log(several ? model.name() + "/skipped" : "skipped", 1);
}

}  // namespace lockstep::detail
