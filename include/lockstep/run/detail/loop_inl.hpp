#pragma once

#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/stopwatch.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/model_ref.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/run/detail/loop.hpp>
#include <lockstep/run/detail/reports.hpp>
#include <lockstep/run/detail/saves.hpp>
#include <lockstep/run/detail/settings.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/detail/any_scheduler.hpp>
#include <lockstep/train/detail/replicas.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/model.hpp>

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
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
      saves_(std::make_unique<RunSaves>(group, options_)),
      reports_(std::make_unique<RunReports>(group)) {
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
  checkpointer().add("run", state_);
}

LOCKSTEP_INLINE RunLoop::~RunLoop() = default;

LOCKSTEP_INLINE void RunLoop::require_end_without_data() const {
  require(!options_.length || options_.length->unit != Unit::epochs || options_.max_steps_per_epoch,
          "Run: length is {}, but with no dataset an epoch never ends; give it in steps, or set "
          "max_steps_per_epoch",
          text_of(options_.length));
}

LOCKSTEP_INLINE void RunLoop::start(const StepOrder& order, c10::function_ref<DataSummary()> summarise_data) {
  step_.state().require_outside_loop();
  const auto identity = order.identity();
  if (data_) {
    recover();
    require<UsageError>(identity == *data_,
                        "Run: steps() was given other data than before, {} after {}; use a "
                        "second Run for a second dataset",
                        identity, *data_);
    return;
  }
  require<UsageError>(!step_.trained_models().empty(),
                      "Run: there is nothing to train; call attach before steps()");
  const auto data = summarise_data();
  auto agreed = identity;
  if (data.from_files) agreed.emplace_back("data", data.digest);
  require_agreement(group_, agreed);
  if (group_.is_main() && !data.files.empty()) note("{}", data.files);
  restore(order, data);
  data_ = identity;
  if (!saves_->saved_step()) return;
  print(fmt::format("resumed after step {}", *saves_->saved_step()));
  if (reason_to_end() != Ending::finished) return;
  ending_ = Ending::finished;
  print("the run had finished; give a greater length to go on");
}

LOCKSTEP_INLINE void RunLoop::enter_loop(RunStep::IndicesOf indices_of) {
  step_.enter_loop(std::move(indices_of));
  ending_ = Ending::none;
  exceptions_at_entry_ = std::uncaught_exceptions();
  loop_time_.emplace(seconds_in_loops_);
}

LOCKSTEP_INLINE bool RunLoop::end_step() {
  require<UsageError>(step_.state().in_loop(),
                      "Run: end_step() is called with no step under way; call next() first");
  if (ending_ != Ending::none) return false;
  if (step_.state().in_step()) {
    step_.require_complete();
    count_step();
    if (is_replica_check_due(options_.check_replicas_every, state_.progress.steps, steps_here_))
      check_models();
    if (options_.max_idle_steps > 0 && state_.idle_steps >= options_.max_idle_steps &&
        reason_to_end() == Ending::none)
      give_up();
  }
  if (const auto reason = reason_to_end(); reason != Ending::none) {
    end(reason);
    return false;
  }
  if (saves_->is_due()) save();
  return true;
}

LOCKSTEP_INLINE bool RunLoop::next_step(c10::function_ref<std::optional<StepShare>()> read) {
  while (end_step()) {
    std::optional<StepShare> share;
    step_.wait_for_data([&] { share = read(); });
    if (!share) {
      end(Ending::finished);
      return false;
    }
    if (const auto& every = options_.checkpoints.every) periods_before_ = measure(every->unit) / every->count;
    if (options_.length) length_before_ = measure(options_.length->unit);
    if (!passes_over(share->plan.after.steps)) {
      step_.begin(*share);
      return true;
    }
    pass_over(share->plan);
  }
  return false;
}

LOCKSTEP_INLINE bool RunLoop::passes_over(std::int64_t step) const {
  return std::ranges::any_of(options_.pass_over,
                             [&](const StepRange& range) { return range.contains(step); });
}

LOCKSTEP_INLINE void RunLoop::pass_over(const PlannedStep& step) {
  for (const auto& [first, last] : options_.pass_over) {
    if (first == step.after.steps) print(fmt::format("passing over steps {} to {}", first, last));
  }
  advance(step, step.size * options_.tokens_per_sample.value_or(0));
}

LOCKSTEP_INLINE void RunLoop::advance(const PlannedStep& step, std::int64_t tokens) {
  state_.progress = step.after;
  state_.tokens += tokens;
  if (const auto& every = options_.checkpoints.every;
      every && measure(every->unit) / every->count > periods_before_)
    saves_->set_due();
}

LOCKSTEP_INLINE void RunLoop::leave_loop() noexcept {
  const auto& step = step_.state();
  const bool by_exception = std::uncaught_exceptions() > exceptions_at_entry_;
  if (step.in_step() && step.updates() > 0 && step.phase() != Phase::in_optimizer && !by_exception)
    count_step();
  step_.leave_loop();
  loop_time_.reset();
  try {
    saves_->note_modes();
    if (!saves_->is_requested()) return;
    require(!by_exception, "an exception left the loop");
    save_now();
  } catch (const std::exception& error) {
    if (group_.is_main())
      warn("Run: the checkpoint that was requested in step {} is not saved: {}", step.info().number,
           error.what());
  }
}

LOCKSTEP_INLINE void RunLoop::warn_of_unsaved_steps() const {
  const auto saved = saves_->saved_step().value_or(0);
  if (!group_.is_main() || !saves_->enabled() || state_.progress.steps <= saved ||
      std::uncaught_exceptions() > exceptions_at_entry_)
    return;
  warn(
      "Run: steps {} to {} are in no checkpoint; to keep them, call run.checkpoint() before you leave your "
      "loop",
      saved + 1, state_.progress.steps);
}

LOCKSTEP_INLINE void RunLoop::request_checkpoint(std::optional<double> score) {
  require<UsageError>(has_started(), "Run: checkpoint() comes after steps(), which restores the run");
  if (saves_->enabled()) {
    saves_->request(score);
    if (!step_.state().in_step()) save_now();
    return;
  }
  step_.state().require_not_broken();
  if (group_.is_main() && !std::exchange(warned_of_no_directory_, true))
    warn("Run: checkpoint() saves nothing, as there is nowhere to save; set checkpoints.directory");
}

LOCKSTEP_INLINE void RunLoop::finish() {
  state_.finished_at_length = text_of(options_.length);
  if (has_started() && saves_->enabled()) request_checkpoint(std::nullopt);
}

LOCKSTEP_INLINE void RunLoop::print(std::string_view line) { reports_->print(line); }

LOCKSTEP_INLINE Checkpointer& RunLoop::checkpointer() { return saves_->checkpointer(); }

LOCKSTEP_INLINE void RunLoop::restore(const StepOrder& order, const DataSummary& data) {
  const auto set_extent = [&] {
    auto extent = extent_of(options_, state_, order);
    for (const auto& model : step_.trained_models()) model->scheduler().set_extent(extent);
    return extent;
  };
  set_extent();
  const auto length = text_of(options_.length);
  const bool finished = !state_.finished_at_length.empty();
  const auto [saved, current] = saves_->resume(order.identity(), data);
  state_.version = RunState().version;
  if (state_.finished_at_length != length) state_.finished_at_length = finished ? length : "";
  if (state_.skip_requested) step_.request_skip();
  replan(state_, saved, current, order);
  reports_->open(options_, state_.progress.steps, set_extent().updates, saves_->has_branched(),
                 saves_->all_settings(), named_models_);
}

LOCKSTEP_INLINE void RunLoop::recover() {
  const ActivityScope activity(group_, "checkpoint");
  succeed_together(group_, [&] { step_.state().require_not_broken(); });
  const auto steps = group_.all_gather(state_.progress.steps);
  require<GroupError>(std::ranges::count(steps, steps[0]) == group_.size(),
                      "Run: the ranks left the loop after different steps, {}; make a new Run, which resumes "
                      "from the last checkpoint",
                      steps);
  for (const auto& model : step_.trained_models()) model->finish_dropped_exchange(step_.state());
}

LOCKSTEP_INLINE void RunLoop::check_models() {
  saves_->warn_of_changes();
  if (options_.check_replicas_every == 0) return;
  for (const auto& model : models_) check_replicas(group_, model);
}

LOCKSTEP_INLINE void RunLoop::give_up() {
  end(Ending::none);
  fail<UsageError>(
      "Run: the length is {}, but {} steps in a row have added nothing to it, so the run would never end; "
      "{}. Mend that, give the length in steps, or raise max_idle_steps",
      text_of(options_.length), state_.idle_steps, step_.cause_of_last_skip());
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
  advance(step_.share().plan, record.tokens);
  ++steps_here_;
  const auto& length = options_.length;
  const bool may_stall = length && (length->unit == Unit::updates || length->unit == Unit::tokens);
  state_.idle_steps = may_stall && measure(length->unit) == length_before_ ? state_.idle_steps + 1 : 0;

  record.step = state_.progress.steps;
  record.samples = state_.progress.samples;
  record.tokens = state_.tokens == state_.progress.samples ? 0 : state_.tokens;
  if (const auto* mixture = std::get_if<Mixture>(&options_.loader.sampling)) {
    const auto counts = mixture->counts(record.samples);
    for (std::size_t source = 0; source < counts.size(); ++source) {
      const auto& [name, size, weight] = mixture->sources()[source];
      record.metrics.emplace_back(name + "/samples", static_cast<double>(counts[source]));
      record.metrics.emplace_back(name + "/epochs",
                                  static_cast<double>(counts[source]) / static_cast<double>(size));
    }
  }
  reports_->write(record);
  if (step_.takes_fingerprints()) reports_->write(record, step_.fingerprint());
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
  if (saves_->enabled() && (saves_->is_due() || state_.progress.steps > saves_->saved_step().value_or(0))) {
    save();
  } else {
    check_models();
  }
  saves_->wait();
  ending_ = reason;
  if (reason == Ending::interrupted) mark_interrupted(group_);
  // Code after the loop draws the same numbers whether or not this process ran any step.
  rekey_default_generators(derive_seed(options_.seed, Purpose::step, state_.progress.steps, 0),
                           group_.device());
  loop_time_.reset();
  if (!group_.is_main()) return;
  TimeSpent time{.data = step_.seconds_waiting_for_data(),
                 .communication = group_.size() > 1 ? step_.state().seconds_in_reductions() : 0,
                 .checkpoint = seconds_saving_};
  time.compute = seconds_in_loops_ - time.data - time.communication - time.checkpoint;
  reports_->finish(time);
  if (reason == Ending::stopped || reason == Ending::interrupted) {
    print(fmt::format("{} after step {}{}", reason == Ending::stopped ? "stopped" : "interrupted",
                      state_.progress.steps, saves_->enabled() ? "" : ", with no directory to save to"));
  }
  for (const auto& model : step_.trained_models()) {
    if (reason != Ending::finished || steps_here_ == 0 || model->scheduler().applied().updates > 0) continue;
    warn(
        "Run: it has finished, but no update of {} was ever applied, so that has learned nothing; see what "
        "its update returns",
        model->name());
  }
}

LOCKSTEP_INLINE void RunLoop::save() {
  const Stopwatch stopwatch(seconds_saving_);
  const ActivityScope activity(group_, "checkpoint");
  check_models();
  if (step_.state().in_loop()) saves_->note_modes();
  state_.skip_requested = group_.all_reduce(step_.state().skip_requested(), Reduce::max);
  reports_->flush();
  saves_->save(state_.progress.steps);
}

LOCKSTEP_INLINE void RunLoop::save_now() {
  recover();
  save();
  saves_->wait();
}

// How a run takes its models and parts, before its first step.

LOCKSTEP_INLINE std::shared_ptr<TrainedModel> RunLoop::attach(
    const std::string& name, const ModelRef& model, const Optimizers& optimizers, const UpdateOptions& update,
    c10::function_ref<std::shared_ptr<AnyScheduler>()> make_scheduler) {
  require_not_started(name);
  const TrainedModelOptions options{
      .update = update,
      .reduction = options_.reduction,
      .full_determinism = options_.full_determinism,
      .loss_scaling = options_.precision == Precision::fp16,
      .expected_weight = static_cast<double>(options_.micro_batch * options_.tokens_per_sample.value_or(1)),
      .max_ranks = options_.max_ranks,
      .shard_optimizer = options_.shard_optimizer};
  for (const auto* part : {"", "/optimizer", "/update", "/scheduler"}) saves_->require_new_name(name + part);
  const auto settings = update_settings(name, update, options_);
  require_agreement(group_, settings);
  make_replicas_equal(group_, name, model);
  auto trained = std::make_shared<TrainedModel>(group_, name, model, options, optimizers, make_scheduler);

  saves_->add_model(name, model, settings);
  checkpointer().add(name + "/optimizer", model, optimizers);
  checkpointer().add(name + "/update", *trained);
  checkpointer().add(name + "/scheduler", trained->scheduler());
  models_.push_back(model);
  named_models_.emplace_back(name, model);
  step_.add_trained(trained);
  return trained;
}

LOCKSTEP_INLINE void RunLoop::add_model(const std::string& name, const ModelRef& model) {
  require_not_started(name);
  saves_->require_new_name(name);
  make_replicas_equal(group_, name, model);
  step_.add_untrained(model);
  saves_->add_model(name, model, {});
  models_.push_back(model);
  named_models_.emplace_back(name, model);
}

LOCKSTEP_INLINE void RunLoop::prepare_for_parts(const std::string& name, std::int64_t count) {
  require_not_started(name);
  saves_->require_new_name(name);
  require(count >= 1 && count <= SumTree::most_leaves, "Run: \"{}\" has {} parts; give 1 to {}", name, count,
          SumTree::most_leaves);
  require_agreement(group_, {{"the count of " + name, std::to_string(count)}});
  step_.note_parts();
}

LOCKSTEP_INLINE std::int64_t RunLoop::make_parts(const std::string& name, std::int64_t count,
                                                 std::shared_ptr<void> parts,
                                                 c10::function_ref<void(std::int64_t)> make) {
  prepare_for_parts(name, count);
  const auto own = StepChains(count, options_.max_ranks).share(group_.rank(), group_.size());
  const auto generators = generator_state(group_.device());
  const auto afterwards = c10::make_scope_exit([&] { restore_generator_state(generators); });
  succeed_together(group_, [&] {
    for (auto index = own.begin; index < own.end; ++index) {
      rekey_default_generators(
          derive_seed(options_.seed, Purpose::part, crc32c(name.data(), name.size()), index),
          group_.device());
      make(index);
    }
  });
  parts_.push_back(std::move(parts));
  return own.begin;
}

LOCKSTEP_INLINE StateRegistry& RunLoop::registry() { return saves_->registry(); }

LOCKSTEP_INLINE void RunLoop::require_not_started(std::string_view name) const {
  require<UsageError>(!has_started(),
                      "Run: \"{}\" comes after steps(), which has restored everything else; attach "
                      "and add before that call",
                      name);
}

}  // namespace lockstep::detail
