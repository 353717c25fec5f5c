#pragma once

#include <lockstep/checkpoint/options.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/batch_options.hpp>
#include <lockstep/detail/base/checks.hpp>
#include <lockstep/detail/base/inline.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/base/stopwatch.hpp>
#include <lockstep/detail/order/step_share.hpp>
#include <lockstep/detail/random/generators.hpp>
#include <lockstep/detail/random/unseeded.hpp>
#include <lockstep/detail/step/any_scheduler.hpp>
#include <lockstep/detail/step/option_checks.hpp>
#include <lockstep/detail/step/replicas.hpp>
#include <lockstep/detail/step/run_loop.hpp>
#include <lockstep/detail/step/settings.hpp>
#include <lockstep/detail/step/step_state.hpp>
#include <lockstep/detail/step/trained_model.hpp>
#include <lockstep/detail/transport/agreement.hpp>
#include <lockstep/detail/transport/group_access.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/run/ending.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/model.hpp>
#include <lockstep/train/model_ref.hpp>
#include <lockstep/train/optimizers.hpp>
#include <lockstep/train/precision.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <cstdint>
#include <exception>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::detail {

LOCKSTEP_INLINE RunLoop::RunLoop(const Group& group, const RunOptions& options)
    : group_(group),
      options_(agreed_options(group, validated(options))),
      step_(group, options_),
      checkpointer_(group, options.checkpoints) {
  if (options.full_determinism) {
    enable_full_determinism({.threads = options.threads.value_or(1), .fill_uninitialized_memory = false});
  } else if (options.threads) {
    at::set_num_threads(*options.threads);
  }
  if (group.is_main() && drew_before_seeding()) {
    warn(
        "Run: random numbers were drawn before any seed was set, so a model or data made from them differ "
        "at every start; make them after the Run, or call set_seed first");
  }
  set_seed(options.seed);
  checkpointer_.add("run", state_);
}

LOCKSTEP_INLINE RunLoop::~RunLoop() = default;

LOCKSTEP_INLINE BatchOptions RunLoop::batch_options() const {
  return {.seed = options_.seed,
          .batch = options_.batch,
          .micro_batch = options_.micro_batch,
          .epoch_end = options_.epoch_end,
          .max_steps_per_epoch = options_.max_steps_per_epoch,
          .loader = options_.loader};
}

LOCKSTEP_INLINE std::shared_ptr<TrainedModel> RunLoop::attach(
    const std::string& name, ModelRef model, const Optimizers& optimizers, const UpdateOptions& update,
    c10::function_ref<std::shared_ptr<AnyScheduler>()> make_scheduler) {
  require_not_started(name);
  const TrainedModelOptions options{
      .update = update,
      .reduction = options_.reduction,
      .full_determinism = options_.full_determinism,
      .loss_scaling = options_.precision == Precision::fp16,
      .expected_weight = static_cast<double>(options_.micro_batch * options_.tokens_per_sample.value_or(1))};
  auto trained = std::make_shared<TrainedModel>(group_, name, model, options, optimizers, make_scheduler);
  require_agreement(group_, {{name + " max_grad_norm", text_of(update.max_grad_norm)}});
  replicate_and_save(name, model);
  checkpointer_.add(name + "/optimizer", model, optimizers);
  checkpointer_.add(name + "/update", *trained);
  checkpointer_.add(name + "/scheduler", trained->scheduler());
  step_.add_trained(trained);
  return trained;
}

LOCKSTEP_INLINE void RunLoop::add_model(const std::string& name, ModelRef model) {
  require_not_started(name);
  replicate_and_save(name, model);
  step_.add_untrained(model);
}

LOCKSTEP_INLINE void RunLoop::start(const NamedTexts& data, const RunExtent& extent) {
  step_.state().require_can_enter_loop();
  if (data_) {
    require<UsageError>(data == *data_,
                        "Run: steps() was given other data than before, {} after {}; use a "
                        "second Run for a second dataset",
                        data, *data_);
    return;
  }
  require<UsageError>(!step_.trained_models().empty(),
                      "Run: there is nothing to train; call attach before steps()");
  require_agreement(group_, data);
  for (const auto& model : step_.trained_models()) model->scheduler().set_extent(extent);
  restore(data);
  data_ = data;
  if (group_.is_main()) reporter_.emplace(options_.report, state_.progress.steps, extent.updates);
  if (saved_step_) print(fmt::format("resumed after step {}", *saved_step_));
}

LOCKSTEP_INLINE void RunLoop::enter_loop() {
  step_.enter_loop();
  ending_ = Ending::none;
  exceptions_at_entry_ = std::uncaught_exceptions();
  loop_time_.emplace(seconds_in_loops_);
}

LOCKSTEP_INLINE bool RunLoop::next_step(c10::function_ref<std::optional<StepShare>()> read) {
  if (step_.state().in_step()) {
    step_.require_complete();
    count_step();
    const auto period = options_.check_replicas_every;
    if (period > 0 && state_.progress.steps % period == 0) {
      for (const auto& model : models_) check_replicas(group_, model);
    }
  }
  if (const auto reason = reason_to_end(); reason != Ending::none) {
    end(reason);
    return false;
  }
  if (checkpoint_due_) save();

  std::optional<StepShare> share;
  step_.wait_for_data([&] { share = read(); });
  if (!share) {
    end(Ending::finished);
    return false;
  }
  if (const auto& every = options_.checkpoints.every) periods_before_ = measure(every->unit) / every->count;
  step_.begin(*share);
  return true;
}

LOCKSTEP_INLINE void RunLoop::leave_loop() noexcept {
  const auto& step = step_.state();
  const bool by_exception = std::uncaught_exceptions() > exceptions_at_entry_;
  try {
    if (step.in_step() && step.updates() > 0 && step.phase() != Phase::in_optimizer && !by_exception)
      count_step();
  } catch (const std::exception& error) {
    warn("Run: the last step could not be reported: {}", error.what());
  }
  step_.leave_loop();
  loop_time_.reset();
}

LOCKSTEP_INLINE void RunLoop::request_checkpoint(std::optional<double> score) {
  require<UsageError>(has_started(), "Run: checkpoint() comes after steps(), which restores the run");
  step_.state().require_not_broken();
  checkpoint_due_ = true;
  score_ = score;
  if (step_.state().in_loop()) return;
  save();
  checkpointer_.wait();
}

LOCKSTEP_INLINE void RunLoop::finish() { state_.finished_at_length = text_of(options_.length); }

LOCKSTEP_INLINE void RunLoop::print(std::string_view line) {
  reporter_ ? reporter_->print(line) : group_.print(line);
}

LOCKSTEP_INLINE void RunLoop::require_not_started(std::string_view name) const {
  require<UsageError>(!has_started(),
                      "Run: \"{}\" comes after steps(), which has restored everything else; attach "
                      "and add before that call",
                      name);
}

LOCKSTEP_INLINE void RunLoop::replicate_and_save(const std::string& name, ModelRef model) {
  make_replicas_equal(group_, name, model);
  checkpointer_.add(name, *model);
  models_.push_back(model);
}

LOCKSTEP_INLINE void RunLoop::restore(const NamedTexts& data) {
  RunSettings settings{.must_match = deciding_settings(options_),
                       .affect_bits = rounding_settings(options_, group_.device())};
  settings.must_match.insert(settings.must_match.end(), data.begin(), data.end());
  saved_step_ = checkpointer_.resume(settings);
  require_state_version("Run", state_.version, 1);
  if (state_.finished_at_length != text_of(options_.length)) state_.finished_at_length.clear();
}

LOCKSTEP_INLINE std::int64_t RunLoop::measure(Unit unit) const {
  switch (unit) {
    case Unit::updates:
      return step_.trained_models().front()->scheduler().applied().updates;
    case Unit::samples:
      return state_.progress.samples;
    case Unit::tokens:
      return state_.tokens;
    case Unit::epochs:
      return state_.progress.epoch;
    default:
      return state_.progress.steps;
  }
}

LOCKSTEP_INLINE void RunLoop::count_step() {
  auto record = step_.end();
  state_.progress = step_.share().plan.after;
  state_.tokens += record.tokens;
  if (const auto& every = options_.checkpoints.every) {
    checkpoint_due_ |= measure(every->unit) / every->count > periods_before_;
  }
  if (!reporter_) return;
  record.step = state_.progress.steps;
  record.samples = state_.progress.samples;
  record.tokens = state_.tokens == state_.progress.samples ? 0 : state_.tokens;
  reporter_->write(record);
}

LOCKSTEP_INLINE Ending RunLoop::reason_to_end() const {
  const auto& length = options_.length;
  if (!state_.finished_at_length.empty() || (length && measure(length->unit) >= length->count))
    return Ending::finished;
  if (options_.stop.after_steps && state_.progress.steps >= *options_.stop.after_steps)
    return Ending::stopped;
  const auto& agreed = step_.state().agreed();
  return agreed.interrupt ? Ending::interrupted : agreed.stop ? Ending::stopped : Ending::none;
}

LOCKSTEP_INLINE void RunLoop::end(Ending reason) {
  ending_ = reason;
  if (checkpoint_due_ || state_.progress.steps > saved_step_.value_or(0)) save();
  checkpointer_.wait();
  if (reason == Ending::interrupted) mark_interrupted(group_);
  // Code after the loop draws the same numbers whether or not this process ran any step.
  rekey_default_generators(derive_seed(options_.seed, Purpose::step, state_.progress.steps, 0),
                           group_.device());
  loop_time_.reset();
  if (!reporter_) return;
  TimeSpent time{.data = step_.seconds_waiting_for_data(),
                 .communication = group_.size() > 1 ? step_.state().seconds_in_reductions() : 0,
                 .checkpoint = seconds_saving_};
  time.compute = seconds_in_loops_ - time.data - time.communication - time.checkpoint;
  reporter_->finish(time);
  if (reason != Ending::finished) {
    print(fmt::format("{} after step {}", reason == Ending::stopped ? "stopped" : "interrupted",
                      state_.progress.steps));
  }
}

LOCKSTEP_INLINE void RunLoop::save() {
  checkpoint_due_ = false;
  if (options_.checkpoints.directory.empty()) return;
  const Stopwatch stopwatch(seconds_saving_);
  if (reporter_) reporter_->flush();
  checkpointer_.save(state_.progress.steps, std::exchange(score_, std::nullopt));
  saved_step_ = state_.progress.steps;
}

}  // namespace lockstep::detail
