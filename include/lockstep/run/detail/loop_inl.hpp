#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/stopwatch.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/fetch.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/detail/modules.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/report/record.hpp>
#include <lockstep/run/detail/host_loop_watch.hpp>
#include <lockstep/run/detail/interrupt_watch.hpp>
#include <lockstep/run/detail/loop.hpp>
#include <lockstep/run/detail/profiler.hpp>
#include <lockstep/run/detail/reports.hpp>
#include <lockstep/run/detail/rescue.hpp>
#include <lockstep/run/detail/saves.hpp>
#include <lockstep/run/detail/settings.hpp>
#include <lockstep/run/detail/step_counter.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/detail/profile_span.hpp>
#include <lockstep/train/detail/replicas.hpp>
#include <lockstep/train/detail/step_state.hpp>
#include <lockstep/train/detail/trained_model.hpp>
#include <lockstep/train/detail/update_settings.hpp>
#include <lockstep/train/model.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/Parallel.h>
#include <c10/util/FunctionRef.h>
#include <c10/util/ScopeExit.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <algorithm>
#include <bit>
#include <chrono>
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
      trainer_(group, update_settings_of(options_)),
      counter_(std::make_unique<StepCounter>(options_, trainer_, state_)),
      interrupts_(std::make_unique<InterruptWatch>(group, options.stop)),
      saves_(std::make_unique<RunSaves>(group, options_)),
      reports_(std::make_unique<RunReports>(group)),
      profiler_(std::make_unique<RunProfiler>(group, options.profile)) {
  if (options.full_determinism) {
    enable_full_determinism({.threads = options.threads.value_or(1), .fill_uninitialized_memory = false});
  } else if (options.threads) {
    at::set_num_threads(*options.threads);
  }
  if (group.all_reduce(drew_before_seeding(), Reduce::max)) {
    constexpr const char* remedy = "make them after the Run, or call set_seed first";
    require<UsageError>(group.size() == 1,
                        "Run: random numbers were drawn before any seed was set, so data made from them "
                        "differ between the ranks; {}",
                        remedy);
    warn(
        "Run: random numbers were drawn before any seed was set, so a model or data made from them differ at "
        "every start; {}",
        remedy);
  }
  set_seed(options.seed);
  saves_->objects().add("run", state_);
}

LOCKSTEP_INLINE RunLoop::~RunLoop() = default;

LOCKSTEP_INLINE const StepShare& RunLoop::share() const { return counter_->share(); }

LOCKSTEP_INLINE EpochTotals RunLoop::epoch_totals() const { return counter_->epoch_totals(); }

LOCKSTEP_INLINE void RunLoop::start(Feed& feed) {
  trainer_.state().require_outside_loop();
  const auto order = feed.reader().identity();
  if (order_) {
    recover();
    require<UsageError>(
        order == *order_,
        "Run: steps() was given other data than before, {} after {}; use a second Run for a second dataset",
        settings_of(order), settings_of(*order_));
    return;
  }
  require<UsageError>(!trainer_.trained().empty(),
                      "Run: there is nothing to train; call attach before steps()");
  const auto data = feed.summary();
  auto agreed = settings_of(order);
  if (data.from_files) agreed.emplace_back("data", data.digest);
  require_agreement(group_, agreed);
  if (group_.is_main() && !data.files.empty()) note("{}", data.files);
  restore(feed);
  order_ = feed.reader().identity();
  if (saves_->enabled()) {
    host_loop_ = std::make_unique<HostLoopWatch>(group_, saves_->objects());
    rescue_ = std::make_unique<Rescue>(group_, trainer_, *saves_, *reports_, state_);
  }
  if (!saves_->saved_step()) return;
  if (state_.progress.steps > 0) key_between_steps();
  print(fmt::format("resumed after step {}", *saves_->saved_step()));
  if (reason_to_end() != Ending::finished) return;
  ending_ = Ending::finished;
  print("the run had finished; give a greater length to go on");
}

LOCKSTEP_INLINE ReadOptions RunLoop::read_options() const {
  ReadOptions options = batch_options_of(options_);
  options.for_batch_norm =
      std::ranges::any_of(trainer_.models(), [](const auto& named) { return has_batch_norm(*named.second); });
  options.coarse_blocks = coarse_blocks_;
  return options;
}

LOCKSTEP_INLINE void RunLoop::keep_defaults(const RunSettings& stored, Feed& feed) {
  auto options = read_options();
  if (!take_stored_defaults(stored, options)) return;
  options_.batch = options.batch;
  coarse_blocks_ = options.coarse_blocks;
  feed.set_options(options);
}

LOCKSTEP_INLINE ReadOptions read_options_of_stored_run(const RunOptions& run) {
  ReadOptions options = batch_options_of(run);
  if (const auto& directory = run.checkpoints.directory; !directory.empty()) {
    if (const auto folders = checkpoint_folders(directory); !folders.empty())
      take_stored_defaults(read_manifest(folders.front()).settings, options);
  }
  options.batch = options.batch.value_or(run.micro_batch);
  return options;
}

LOCKSTEP_INLINE void RunLoop::key_between_steps() const {
  rekey_default_generators(derive_seed(options_.seed, Purpose::step, state_.progress.steps, -1),
                           group_.device());
}

LOCKSTEP_INLINE void RunLoop::start_reading(Feed& feed) const {
  std::vector<Range> passed_over;
  passed_over.reserve(options_.pass_over.size());
  for (const auto& [first, last] : options_.pass_over)
    passed_over.push_back({first, std::min(last, max_count - 1) + 1});
  feed.start(state_.progress, std::move(passed_over));
}

LOCKSTEP_INLINE std::shared_ptr<void> RunLoop::borrow_models() {
  return has_started() ? nullptr : saves_->checkpoints().borrow_models();
}

LOCKSTEP_INLINE void RunLoop::enter_loop(Feed& feed) {
  trainer_.state().require_outside_loop();
  trainer_.state().require_not_broken();
  generators_claim_ = claim_default_generators("Run");
  interrupts_->enter_loop();
  follows_pause_ = group_.all_reduce(state_of(group_).must_pause.load(), Reduce::max);
  trainer_.enter_loop(&feed);
  trainer_.state().agree({.interrupt = follows_pause_});
  ending_ = Ending::none;
  exceptions_at_entry_ = std::uncaught_exceptions();
  loop_time_.emplace(seconds_in_loops_);
  if (rescue_) rescue_->note_step(/*has_trained=*/false);
}

LOCKSTEP_INLINE void RunLoop::before_next() {
  if (host_loop_) host_loop_->before_next(trainer_.state().in_step());
}

LOCKSTEP_INLINE bool RunLoop::end_step() {
  require<UsageError>(trainer_.state().in_loop(),
                      "Run: end_step() is called with no step under way; call next() first");
  if (ending_ != Ending::none) return false;
  if (trainer_.state().in_step()) {
    trainer_.require_complete_step();
    saves_->require_held_models();
    count_step();
    if (is_replica_check_due(options_.check_replicas_every, state_.progress.steps, steps_here_))
      check_models();
    if (counter_->has_stalled() && reason_to_end() == Ending::none) {
      end(Ending::none);
      counter_->fail_as_stalled();
    }
    if (reason_to_end() == Ending::none && !saves_->is_due()) rehearse_save();
  }
  if (trainer_.state().take_save_request()) saves_->set_due();
  if (const auto reason = reason_to_end(); reason != Ending::none) {
    end(reason);
    return false;
  }
  if (saves_->is_due()) save();
  return true;
}

LOCKSTEP_INLINE bool RunLoop::next_step() {
  while (end_step()) {
    profiler_->begin_step(state_.progress.steps + 1);
    const auto share = trainer_.read_step();
    if (!share) {
      end(Ending::finished);
      return false;
    }
    const auto holds_it = [&](const StepRange& range) { return range.contains(share->plan.after.steps); };
    if (std::ranges::none_of(options_.pass_over, holds_it)) {
      counter_->begin_step(*share);
      return true;
    }
    pass_over(share->plan);
  }
  return false;
}

LOCKSTEP_INLINE UpdateResult RunLoop::reduce(TrainedModel* model) {
  before_update();
  return trainer_.reduce(trainer_.find(model));
}

LOCKSTEP_INLINE UpdateResult RunLoop::update(TrainedModel* model) {
  auto& trained = trainer_.find(model);
  before_update();
  auto result = trainer_.update(trained);
  counter_->note_update(trained, result);
  if (host_loop_) host_loop_->note_update();
  return result;
}

LOCKSTEP_INLINE void RunLoop::before_update() {
  saves_->checkpoints().require_module_options();
  if (interrupts_->is_due()) trainer_.state().request_interrupt();
  if (saves_->enabled() && saves_->checkpoints().clock().is_due()) trainer_.state().request_save();
}

LOCKSTEP_INLINE void RunLoop::share_requests() {
  const bool is_late = saves_->enabled() && saves_->checkpoints().clock().is_due();
  trainer_.state().agree({.interrupt = group_.all_reduce(interrupts_->is_due(), Reduce::max),
                          .save = group_.all_reduce(is_late, Reduce::max)});
}

/// An optimizer's state appears with its first applied update.
LOCKSTEP_INLINE void RunLoop::rehearse_save() {
  if (has_rehearsed_ || !std::has_single_bit(static_cast<std::uint64_t>(steps_here_))) return;
  const Stopwatch stopwatch(seconds_saving_);
  const ProfileSpan span("checkpoint");
  saves_->checkpoints().rehearse();
  has_rehearsed_ = std::ranges::all_of(
      trainer_.trained(), [](const auto& model) { return model->scheduler().applied().updates > 0; });
}

LOCKSTEP_INLINE void RunLoop::pass_over(const PlannedStep& step) {
  for (const auto& [first, last] : options_.pass_over) {
    if (first == step.after.steps) print(fmt::format("passing over steps {} to {}", first, last));
  }
  counter_->pass_over(step);
  if (counter_->has_ended_period()) saves_->set_due();
  if (constexpr std::int64_t period = 16; step.after.steps % period == 0) share_requests();
}

LOCKSTEP_INLINE void RunLoop::leave_loop() noexcept {
  const auto& step = trainer_.state();
  const bool by_exception = std::uncaught_exceptions() > exceptions_at_entry_;
  try {
    if (step.in_step() && step.updates() > 0 && step.phase() != Phase::in_optimizer && !by_exception)
      count_step();
  } catch (const std::exception& error) {
    saves_->report_lost(state_.progress.steps, error.what());
  }
  trainer_.leave_loop();
  loop_time_.reset();
  generators_claim_.reset();
  // The signals are still caught: torchrun ends the survivors of a failure with SIGTERM.
  if (by_exception && rescue_ && ending_ == Ending::none) rescue_->attempt();
  try {
    saves_->objects().note_modes();
    if (!by_exception && ending_ == Ending::none && saves_->has_unsaved(state_.progress.steps)) save_now();
    if (by_exception && saves_->is_requested() && step.info().number > state_.progress.steps &&
        group_.is_main())
      warn("Run: the checkpoint that was requested in step {} is not saved: an exception left the loop",
           step.info().number);
  } catch (const std::exception& error) {
    if (rescue_ && group_.size() > 1 && step_channel(group_).has_failed()) {
      rescue_->attempt();
    } else {
      saves_->report_lost(state_.progress.steps, error.what());
    }
  }
  state_of(group_).activity->step_time = std::chrono::milliseconds(0);
  profiler_->stop();
  interrupts_->leave_loop();
}

LOCKSTEP_INLINE void RunLoop::request_checkpoint(std::optional<double> score) {
  require<UsageError>(has_started(), "Run: checkpoint() comes after steps(), which restores the run");
  if (saves_->enabled()) {
    saves_->request(score);
    if (!trainer_.state().in_step()) save_now();
    return;
  }
  trainer_.state().require_not_broken();
  if (group_.is_main() && !options_.checkpoints.optional && !std::exchange(warned_of_no_directory_, true))
    warn("Run: checkpoint() saves nothing, as there is nowhere to save; set checkpoints.directory");
}

LOCKSTEP_INLINE void RunLoop::finish() {
  state_.finished_at_length = text_of(options_.length);
  if (has_started() && saves_->enabled()) request_checkpoint(std::nullopt);
}

LOCKSTEP_INLINE void RunLoop::print(std::string_view line) { reports_->print(line); }

LOCKSTEP_INLINE void RunLoop::restore(Feed& feed) {
  const auto set_extent = [&] {
    auto extent = extent_of(options_, state_, feed.reader());
    for (const auto& model : trainer_.trained()) {
      auto& scheduler = model->scheduler();
      scheduler.set_extent(scheduler.pace() == Pace::epoch ? in_epochs(extent, options_.length) : extent);
    }
    return extent;
  };
  set_extent();
  const auto length = text_of(options_.length);
  const bool finished = !state_.finished_at_length.empty();
  const auto saved = saves_->resume(feed, state_, [&](const RunSettings& stored) {
    keep_defaults(stored, feed);
    set_extent();
  });
  const auto& reader = feed.reader();
  if (state_.version < 3) state_.counts_tokens = state_.tokens != state_.progress.samples;
  state_.version = RunState().version;
  if (state_.finished_at_length != length) state_.finished_at_length = finished ? length : "";
  if (state_.skip_requested) trainer_.request_skip();
  if (saved && saved->steps != step_settings_of(options_, reader.identity().shape))
    replan(state_, saved->steps.source, reader);
  for (const auto& model : trainer_.trained()) model->scheduler().move_to(state_.progress);
  state_.is_branch |= saves_->has_branched();
  reports_->open(
      options_, state_.progress.steps,
      {{.step = state_.last_step, .lr = state_.last_lr, .loss = state_.last_loss}, state_.is_branch},
      set_extent().updates, saves_->has_branched(), saves_->fingerprint_settings(), trainer_.models(),
      saves_->take_missed_reports());
}

LOCKSTEP_INLINE void RunLoop::recover() {
  const ActivityScope activity(group_, "checkpoint");
  succeed_together(group_, [&] { trainer_.state().require_not_broken(); });
  const auto steps = group_.all_gather(state_.progress.steps);
  require<GroupError>(std::ranges::count(steps, steps[0]) == group_.size(),
                      "Run: the ranks left the loop after different steps, {}; make a new Run, which resumes "
                      "from the last checkpoint",
                      steps);
  for (const auto& model : trainer_.trained()) model->finish_dropped_exchange(trainer_.state().info());
}

LOCKSTEP_INLINE void RunLoop::check_models() {
  succeed_together(group_, [&] { saves_->require_same_weights(); });
  if (options_.check_replicas_every == 0) return;
  for (const auto& [name, model] : trainer_.models()) check_replicas(group_, model);
}

LOCKSTEP_INLINE void RunLoop::count_step() {
  const auto record = counter_->end_step();
  ++steps_here_;
  if (counter_->has_ended_period()) saves_->set_due();
  reports_->write(record, trainer_.fingerprint());
  if (rescue_) rescue_->note_step(/*has_trained=*/true);
}

LOCKSTEP_INLINE Ending RunLoop::reason_to_end() const {
  if (!state_.finished_at_length.empty() || counter_->has_reached_length()) return Ending::finished;
  if (options_.stop.after_steps && state_.progress.steps >= *options_.stop.after_steps)
    return Ending::stopped;
  const auto& agreed = trainer_.state().agreed();
  return agreed.interrupt ? Ending::interrupted : agreed.stop ? Ending::stopped : Ending::none;
}

LOCKSTEP_INLINE void RunLoop::end(Ending reason) {
  for (const auto& model : trainer_.trained()) {
    if (reason == Ending::finished && model->scheduler().applied().updates == 0)
      model->skips().require_weight();
  }
  if (saves_->has_unsaved(state_.progress.steps)) {
    save();
  } else {
    check_models();
  }
  saves_->wait();
  ending_ = reason;

  // Code after the loop draws the same numbers whether or not this process ran any step.
  rekey_default_generators(derive_seed(options_.seed, Purpose::step, state_.progress.steps, 0),
                           group_.device());
  loop_time_.reset();
  profiler_->stop();
  if (group_.is_main()) report_end();
  if (reason == Ending::interrupted) interrupts_->pause(/*is_own=*/!follows_pause_);
}

LOCKSTEP_INLINE void RunLoop::report_end() {
  const auto reason = ending_;
  TimeSpent time{.data = trainer_.seconds_waiting_for_data(),
                 .communication = group_.size() > 1 ? trainer_.seconds_in_reductions() : 0,
                 .checkpoint = seconds_saving_};
  time.compute = seconds_in_loops_ - time.data - time.communication - time.checkpoint;
  reports_->finish(time);
  if (reason == Ending::stopped || reason == Ending::interrupted) {
    print(fmt::format("{} after step {}{}", reason == Ending::stopped ? "stopped" : "interrupted",
                      state_.progress.steps, saves_->enabled() ? "" : ", with no directory to save to"));
  }
  for (const auto& model : trainer_.trained()) {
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
  const ProfileSpan span("checkpoint");
  saves_->require_held_models();
  check_models();
  if (trainer_.state().in_loop()) saves_->objects().note_modes();
  state_.skip_requested = group_.all_reduce(trainer_.state().skip_requested(), Reduce::max);
  reports_->flush();
  const bool is_stuck = std::ranges::any_of(trainer_.trained(), &TrainedModel::is_stuck);
  const auto is_finite = [](const auto& named) { return has_finite_parameters(*named.second); };
  if (is_stuck && !group_.all_reduce(std::ranges::all_of(trainer_.models(), is_finite), Reduce::min))
    return saves_->pass_up(state_.progress.steps);
  saves_->save(state_.progress.steps, is_stuck);
}

LOCKSTEP_INLINE void RunLoop::save_now() {
  recover();
  save();
  saves_->wait();
}

}  // namespace lockstep::detail
