#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/overlap_vote.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/stopwatch.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/data/detail/feed.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/model/optimizers.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/train/detail/control.hpp>
#include <lockstep/train/detail/model_buffers.hpp>
#include <lockstep/train/detail/replicas.hpp>
#include <lockstep/train/detail/step_fingerprint.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/detail/trainer.hpp>
#include <lockstep/train/scheduler.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <utility>

namespace lockstep::detail {

inline constexpr const char* data_activity = "the data loader";

inline void validate(const UpdateSettings& settings) {
  const auto* who = settings.who;
  require(settings.reduction.bucket_bytes >= 1, "{}: reduction.bucket_bytes is {}; give 1 or more", who,
          settings.reduction.bucket_bytes);
  require(settings.expected_weight > 0 && std::isfinite(settings.expected_weight),
          "{}: expected_weight is {}; give a number above 0", who, settings.expected_weight);
  require(settings.check_replicas_every >= 0,
          "{}: check_replicas_every is {}; give a number of steps, or 0 for never", who,
          settings.check_replicas_every);
  require(settings.max_ranks.value_or(1) >= 1, "{}: max_ranks is {}; give 1 or more", who,
          settings.max_ranks.value_or(1));
}

inline void warn_of_max_ranks(const Group& group, const UpdateSettings& settings) {
  if (!settings.max_ranks || !group.is_main()) return;
  const int most = *settings.max_ranks;
  if (!settings.full_determinism)
    warn("{}: max_ranks is {}, which saves memory only under full_determinism; leave it out", settings.who,
         most);
  if (group.size() > most) {
    warn(
        "{}: max_ranks is {}, so {} of the {} ranks get no samples; use fewer, or raise it, which changes "
        "the bits",
        settings.who, most, group.size() - most, group.size());
  }
}

/// Collective. Kernels round differently on another model of device, and dropout draws other masks.
inline void warn_of_unlike_devices(const Group& group) {
  const auto models = group.all_gather(device_model(group.device()));
  if (!group.is_main() || std::ranges::count(models, models[0]) == group.size()) return;
  warn(
      "full_determinism: the ranks compute on unlike devices, so the bits depend on the layout; use one "
      "model{}",
      list_by_rank(models));
}

LOCKSTEP_INLINE Trainer::Trainer(const Group& group, const UpdateSettings& settings)
    : group_(group),
      settings_(settings),
      state_(std::make_shared<StepState>(group, settings)),
      control_(std::make_unique<ControlCollective>(group, ControlCollective::Via::step_channel)) {
  validate(settings);
  warn_of_max_ranks(group, settings);
  if (settings.full_determinism) warn_of_unlike_devices(group);
  if (settings.fingerprints) fingerprint_ = std::make_unique<StepFingerprint>(group);
}

LOCKSTEP_INLINE Trainer::~Trainer() = default;

LOCKSTEP_INLINE std::shared_ptr<TrainedModel> Trainer::add_trained(
    const std::string& name, const ModelRef& model, const UpdateOptions& options,
    const Optimizers* optimizers, c10::function_ref<std::shared_ptr<Scheduler>()> make_scheduler) {
  make_replicas_equal(group_, name, model);
  auto added =
      std::make_shared<TrainedModel>(group_, name, model, settings_, options, optimizers, make_scheduler);
  models_.emplace_back(name, model);
  trained_.push_back(added);
  buffers_.push_back(&added->buffers());
  for (const auto& trained : trained_) trained->isolate(trained_.size() > 1);
  return added;
}

LOCKSTEP_INLINE void Trainer::add_untrained(const std::string& name, const ModelRef& model) {
  make_replicas_equal(group_, name, model);
  buffers_.push_back(untrained_.emplace_back(std::make_unique<ModelBuffers>(group_, model, settings_)).get());
  models_.emplace_back(name, model);
}

LOCKSTEP_INLINE void Trainer::enter_loop(Feed* feed) {
  // With parts, a step that is left early is never taken again, so nothing would complete buckets that only
  // some ranks had sent. The group would be of no use to the next Run.
  if (state_->has_parts()) {
    for (const auto& model : trained_) model->forgo_overlap();
  }
  state_->enter_loop();
  feed_ = feed;
}

LOCKSTEP_INLINE std::optional<StepShare> Trainer::read_step() {
  const Stopwatch stopwatch(seconds_waiting_for_data_);
  const ActivityScope activity(group_, data_activity);
  const ProfileSpan span("data");
  return feed_->next();
}

LOCKSTEP_INLINE void Trainer::warn_of_idle_ranks(const StepInfo& step) {
  const auto count = step.micro_batches.value_or(group_.size());
  const bool is_small = count < group_.size();
  if (!std::exchange(last_step_was_small_, is_small) || !is_small || !group_.is_main() ||
      std::exchange(warned_of_idle_ranks_, true))
    return;
  warn(
      "{}: step {} has {} micro-batch{}, so {} of the {} ranks {} idle; use smaller micro-batches, a larger "
      "batch or fewer ranks",
      settings_.who, step.number, count, count == 1 ? "" : "es", group_.size() - count, group_.size(),
      group_.size() - count == 1 ? "is" : "are");
}

LOCKSTEP_INLINE void Trainer::begin_step(const StepInfo& step) {
  warn_of_idle_ranks(step);
  for (const auto& model : trained_) model->begin_step();
  if (fingerprint_) fingerprint_->begin_step();
  state_->begin_step(step);
  if (const auto& vote = state_of(group_).overlap_vote;
      vote && settings_.reduction.overlap && step.micro_batches)
    vote->open();
}

LOCKSTEP_INLINE void Trainer::repeat_pass() { state_->repeat_pass(); }

LOCKSTEP_INLINE void Trainer::begin_pass() {
  state_->begin_pass();
  next_micro_batch_ = state_->info().own.begin;
  pass_had_backward_ = false;
  for (const auto& model : trained_) model->begin_pass();
  try {
    for (auto* buffers : buffers_) buffers->begin_pass(state_->info().micro_batches);
  } catch (...) {
    state_->end_pass(/*complete=*/false);
    throw;
  }
  if (settings_.precision != Precision::fp32) autocast_.emplace(group_.device(), settings_.precision);
}

LOCKSTEP_INLINE bool Trainer::next_micro_batch() {
  forward_.end();
  const auto& step = state_->info();
  if (feed_ != nullptr) feed_->unload();
  if (step.micro_batches && next_micro_batch_ > step.own.begin) {
    for (auto* buffers : buffers_) buffers->end_micro_batch(next_micro_batch_ - 1);
    for (const auto& model : trained_) model->note_trainable();
  }
  const auto index = next_micro_batch_++;
  if (feed_ != nullptr && index < step.own.end) {
    // A survivor that finds a failure sooner has more time to save.
    if (group_.size() > 1 && state_->updates() == 0) step_channel(group_).require_sound();
    load(index);
  }
  state_->begin_micro_batch(index);
  if (index >= step.own.end) {
    decline_overlap(state_of(group_));
    return false;
  }
  forward_ = ProfileSpan("forward");
  return true;
}

LOCKSTEP_INLINE void Trainer::load(std::int64_t micro_batch) {
  const Stopwatch stopwatch(seconds_waiting_for_data_);
  const ActivityScope activity(group_, data_activity);
  const ProfileSpan span("data");
  const auto k = micro_batch - state_->info().own.begin;
  if (fingerprint_) fingerprint_->begin_micro_batch(micro_batch, feed_->indices(k));
  auto& batch = feed_->load(k);
  if (fingerprint_)
    batch.visit_tensors([&](const at::Tensor& tensor) { fingerprint_->add_data(micro_batch, tensor); });
}

LOCKSTEP_INLINE std::int64_t Trainer::micro_batch(std::string_view call) const {
  return state_->micro_batch(call);
}

LOCKSTEP_INLINE std::vector<std::int64_t> Trainer::indices() const {
  const auto k = micro_batch("indices") - state_->info().own.begin;
  return feed_->indices(k);
}

LOCKSTEP_INLINE void Trainer::backward(TrainedModel& model, Aggregation aggregation, const at::Tensor& loss,
                                       const Number& weight) {
  forward_.end();
  const ProfileSpan span("backward");
  std::optional<Autocast> no_autocast;
  if (autocast_) no_autocast.emplace(group_.device(), Precision::fp32);
  model.backward(state_->info(), state_->passes(), micro_batch("backward"), aggregation, loss, weight);
  pass_had_backward_ = true;
  for (auto* buffers : buffers_) buffers->note_weight(weight, buffers == &model.buffers());
}

LOCKSTEP_INLINE void Trainer::add_metric(std::string_view name, Aggregation aggregation, const Number& value,
                                         const Number& weight) {
  state_->add_metric(name, aggregation, value, weight);
}

LOCKSTEP_INLINE void Trainer::gather(std::string_view name, const at::Tensor& rows) {
  state_->gather(name, rows);
}

LOCKSTEP_INLINE void Trainer::end_pass() {
  const auto& step = state_->info();
  for (auto* buffers : buffers_) {
    if (!step.micro_batches) {
      buffers->end_micro_batch(0);
    } else if (next_micro_batch_ <= step.own.end) {
      buffers->put_back();  // A micro-batch was begun and not ended.
    }
  }

  for (const auto& model : trained_) model->end_pass();
  state_->end_pass(/*complete=*/true);
}

LOCKSTEP_INLINE void Trainer::leave_pass() noexcept {
  forward_.end();
  decline_overlap(state_of(group_));
  if (feed_ != nullptr) feed_->unload();
  autocast_.reset();
  if (state_->phase() != Phase::in_pass) return;
  ignoring_device_errors([&] { state_->end_pass(/*complete=*/false); });
  ignoring_device_errors([&] {
    for (auto* buffers : buffers_) buffers->put_back();
  });
}

LOCKSTEP_INLINE StepTotals Trainer::totals() { return state_->totals(); }
LOCKSTEP_INLINE void Trainer::log(std::string_view name, double value) { state_->log(name, value); }
LOCKSTEP_INLINE void Trainer::request_skip() { state_->request_skip(); }
LOCKSTEP_INLINE void Trainer::request_stop() { state_->request_stop(); }

LOCKSTEP_INLINE UpdateResult Trainer::reduce(TrainedModel& model) {
  const ActivityScope activity(group_, update_activity);
  if (!model.is_reduced()) model.show_gradients(sum_and_judge(model));
  return model.reduced_result();
}

LOCKSTEP_INLINE UpdateResult Trainer::update(TrainedModel& model) {
  const ActivityScope activity(group_, update_activity);
  auto result = sum_and_judge(model);

  const ProfileSpan span("optimizer");
  state_->begin_optimizer();
  model.apply(state_->info(), state_->passes(), result);
  state_->end_optimizer();

  model.count(state_->info(), result);
  state_->count_update();
  for (auto* buffers : buffers_) buffers->follow(result.applied());
  return result;
}

LOCKSTEP_INLINE UpdateResult Trainer::sum_and_judge(TrainedModel& model) {
  const ProfileSpan span("reduction");
  decline_overlap(state_of(group_));
  state_->require_complete_pass();
  // After `reduce` the sums stand, and only their norm and the ranks' requests may have changed.
  const bool is_summed = model.is_reduced();
  if (is_summed) model.require_same_optimizers();
  auto message = is_summed ? ControlMessage() : model.control_message(state_->info(), state_->passes());
  message.news.had_backward = pass_had_backward_;
  message.news.changed_new_buffers = std::ranges::any_of(buffers_, &ModelBuffers::has_changed_new);

  DeviceTimer timer(group_.device());
  state_->begin_reduction(message);
  if (!is_summed) model.start_exchange();
  control_->start(std::move(message));
  const auto squared_norm = is_summed ? model.reread_gradients() : model.finish_exchange();
  timer.stop();
  const auto totals = control_->finish(squared_norm);
  seconds_in_reductions_ += timer.seconds();
  const bool by_weight = totals.news.had_backward && (state_->info().micro_batches || totals.loss.weight > 0);
  for (auto* buffers : buffers_) buffers->combine(totals.news.changed_new_buffers, by_weight);
  if (!is_summed) model.check_sharded_replicas(state_->info(), totals);
  state_->end_reduction(totals);

  if (is_summed) return model.judge_again(totals);
  auto result = model.judge(state_->info(), totals, find_non_finite(totals));
  if (fingerprint_) fingerprint_->add_update(model.describe_sums(totals));
  return result;
}

LOCKSTEP_INLINE std::string Trainer::find_non_finite(const ControlTotals& totals) const {
  const auto found =
      std::ranges::find_if(totals.losses, [](const auto& loss) { return !std::isfinite(loss.second); });
  if (found == totals.losses.end()) return {};
  const auto micro_batch = found->first;
  std::string samples;
  if (feed_ != nullptr) {
    const auto& own = state_->info().own;
    const auto indices =
        own.contains(micro_batch) ? feed_->indices(micro_batch - own.begin) : std::vector<std::int64_t>();
    for (const auto& theirs : group_.all_gather(indices)) {
      if (!theirs.empty()) samples = ", with " + name_samples(theirs);
    }
  }
  return fmt::format(" (from micro-batch {}{})", micro_batch, samples);
}

LOCKSTEP_INLINE void Trainer::require_complete_step() const {
  state_->require_complete();
  for (const auto& model : trained_) {
    require<UsageError>(!model->has_gradients(),
                        "{}: step {} ended with gradients of {} unused; call step.update() for it",
                        settings_.who, state_->info().number, model->name());
    model->scheduler().require_own_rates();
  }
}

LOCKSTEP_INLINE void Trainer::leave_loop() noexcept {
  decline_overlap(state_of(group_));
  state_->leave_loop();
  for (const auto& model : trained_) model->remove_pending_gradients();
  feed_ = nullptr;
}

LOCKSTEP_INLINE TrainedModel& Trainer::find(TrainedModel* model) const {
  if (model == nullptr) {
    require<UsageError>(
        trained_.size() == 1,
        "{}: it has {} models; give backward, reduce and update the handle that attach returned",
        settings_.who, trained_.size());
    return *trained_.front();
  }
  require<UsageError>(std::ranges::any_of(trained_, [&](const auto& own) { return own.get() == model; }),
                      "{}: {} is attached to another run; attach it to this one", settings_.who,
                      model->name());
  return *model;
}

}  // namespace lockstep::detail
