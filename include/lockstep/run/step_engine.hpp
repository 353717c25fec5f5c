#pragma once

#include <lockstep/data/feed.hpp>
#include <lockstep/random/seed.hpp>
#include <lockstep/report/stopwatch.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/run/trainee.hpp>
#include <lockstep/run/votes.hpp>
#include <lockstep/train/step_buffers.hpp>

#include <memory>
#include <optional>
#include <vector>

namespace lockstep::detail {

/// What happens within a step, whatever the type of its batches: passes, backward, updates. It also checks
/// that the user's calls come in an order that means the same on any layout.
class StepEngine {
 public:
  StepEngine(const Group& group, const RunOptions& options)
      : votes(options.stop),
        buffers(group),
        group_(group),
        options_(options),
        tally_(group, Tally::Route::step_channel) {}

  std::vector<std::shared_ptr<Attached>> trainees;
  Votes votes;
  StepBuffers buffers;
  TimeSpent time{};

  const FedStep& fed() const { return fed_; }
  bool has_updated() const { return updates_ > 0; }
  /// The step's loss, rate, tokens and metrics.
  StepRecord& record() { return record_; }

  /// Times a wait for data, and names it in case it stalls.
  auto load(std::invocable auto&& wait) {
    const Stopwatch stopwatch(time.data);
    const Place place(group_, "the data loader");
    return wait();
  }

  void begin_step(const FedStep& fed) {
    fed_ = fed;
    record_ = {};
    passes_ = updates_ = 0;
    pass_left_early_ = false;
    tally_.clear();
    for (const auto& trainee : trainees) {
      if (trainee->updater.is_open()) trainee->updater.abandon();
      trainee->last_backward_pass = trainee->last_update_pass = 0;
      trainee->reduced.reset();
    }
    note_step(group_, number());
    rekey(Purpose::step, 0);
  }

  void end_step() {
    require<UsageError>(has_updated(),
                        "Run: step {} ended with no update; call step.update() after the loop over its "
                        "micro-batches, even in a step that you skip with step.skip_update()",
                        number());
    for (const auto& trainee : trainees) {
      require<UsageError>(!trainee->updater.is_open(),
                          "Run: step {} ended with gradients of {} unused; call step.update() for it",
                          number(), trainee->name);
    }
    require<UsageError>(tally_.empty(),
                        "Run: step {} added metrics after its last update, which would have "
                        "carried them; add them before it, or use step.log",
                        number());
    buffers.end_update(false);
  }

  void begin_pass() {
    require<UsageError>(!in_pass_,
                        "Run: loops over a step's micro-batches cannot be nested; write one after the other");
    buffers.begin_pass();
    ++passes_;
    in_pass_ = pass_left_early_ = true;
    micro_batch_ = -1;
    if (options_.precision != Precision::fp32) autocast_.emplace(group_.device(), options_.precision);
  }

  /// Moves on, and returns which of this rank's micro-batches is next, if any.
  std::optional<std::int64_t> next_micro_batch() {
    if (micro_batch_ >= 0) buffers.end_micro_batch(micro_batch_ == 0);
    const auto local = micro_batch_ < 0 ? 0 : micro_batch_ - fed_.share.begin + 1;
    pass_left_early_ = local < fed_.present;
    micro_batch_ = pass_left_early_ ? fed_.share.begin + local : -1;
    return pass_left_early_ ? std::optional(local) : std::nullopt;
  }

  void rekey_for_micro_batch() const { rekey(Purpose::micro_batch, passes_ - 1, micro_batch_); }

  void leave_pass() noexcept {
    if (pass_left_early_) buffers.put_back();
    autocast_.reset();
    in_pass_ = false;
    rekey(Purpose::step, passes_);
  }

  std::int64_t micro_batch(std::string_view call) const {
    require<UsageError>(in_pass_, "Run: {} belongs inside the loop over a step's micro-batches", call);
    return micro_batch_;
  }

  /// Null stands for the run's only model.
  void backward(const Trainee* handle, Form form, const at::Tensor& loss, const Number& weight) {
    auto& trainee = find(handle);
    const auto index = micro_batch("backward");
    if (trainee.updater.is_open()) {
      require<UsageError>(trainee.last_backward_pass == passes_ && !trainee.reduced,
                          "{}: it has gradients from an earlier pass over step {}; update it first",
                          trainee.name, number());
      require<UsageError>(
          trainee.last_backward_micro_batch != index,
          "{}: backward was called twice for one micro-batch; add the losses and call it once", trainee.name);
    }
    trainee.last_backward_pass = passes_;
    trainee.last_backward_micro_batch = index;
    std::optional<Autocast> off;
    if (autocast_) off.emplace(group_.device(), Precision::fp32);
    trainee.updater.backward(index, fed_.micro_batches, form, loss, weight);
  }

  void add(std::string_view name, Form form, const Number& value, const Number& weight) {
    tally_.add(metric_name(name), micro_batch("adding a metric"), form, value, weight);
  }

  void log(std::string_view name, double value) {
    auto& metrics = record_.metrics;
    std::erase_if(metrics, [&](const auto& metric) { return metric.first == name; });
    metrics.emplace_back(metric_name(name), value);
  }

  UpdateResult reduce(const Trainee* handle) {
    auto& trainee = find(handle);
    if (!trainee.reduced) {
      trainee.reduced = exchange_gradients(trainee);
      trainee.updater.unscale();
    }
    return *trainee.reduced;
  }

  UpdateResult update(const Trainee* handle) {
    auto& trainee = find(handle);
    auto result = trainee.reduced ? confirm(trainee) : exchange_gradients(trainee);
    trainee.reduced.reset();
    trainee.last_update_pass = passes_;
    trainee.updater.apply(result);
    buffers.end_update(result.applied());

    const auto size = fed_.plan.size;
    const std::int64_t tokens =
        options_.tokens_per_sample ? size * *options_.tokens_per_sample : std::llround(result.weight);
    if (result.applied()) trainee.advance_schedule({.updates = 1, .samples = size, .tokens = tokens});
    write_down(trainee, result, tokens);
    ++updates_;
    return result;
  }

 private:
  std::int64_t number() const { return fed_.plan.after.steps; }

  void rekey(Purpose purpose, std::integral auto... parts) const {
    rekey_default_generators(derive_seed(options_.seed, purpose, fed_.plan.before.steps, parts...),
                             group_.device());
  }

  Attached& find(const Trainee* handle) const {
    if (handle == nullptr) {
      require<UsageError>(
          trainees.size() == 1,
          "Run: it has {} models; give backward, reduce and update the handle that attach returned",
          trainees.size());
      return *trainees.front();
    }
    require<UsageError>(std::ranges::find(trainees, handle->attached_) != trainees.end(),
                        "Run: {} is attached to another run; attach it to this one", handle->name());
    return *handle->attached_;
  }

  void require_whole_pass(const Attached& trainee) const {
    require<UsageError>(!in_pass_,
                        "Run: update and reduce come once, after the loop over a step's micro-batches; "
                        "move the call out of that loop");
    require<UsageError>(!pass_left_early_,
                        "Run: the loop over the micro-batches of step {} was left early, which would drop "
                        "different samples on each layout; use continue to leave one out",
                        number());
    require<UsageError>(passes_ > trainee.last_update_pass,
                        "{}: an update needs a loop over the step's micro-batches before it", trainee.name);
  }

  void start_tally(std::vector<bool> flags) {
    votes.cast(flags);
    tally_.start(number() * 1024 + updates_, std::move(flags));
  }

  void settle(UpdateResult& result, const Tally::Result& tallied) {
    if (votes.count(tallied.flags) && result.applied()) result.skip = Skip::requested;
    for (const auto& [name, total] : tallied.totals) log(name, total.value());
  }

  UpdateResult exchange_gradients(Attached& trainee) {
    require_whole_pass(trainee);
    const Place place(group_, update_place);
    auto tallied = [&] {
      const Stopwatch stopwatch(group_.size() > 1 ? time.communication : time.compute);
      start_tally(trainee.updater.start_reduction(fed_.micro_batches, tally_));
      auto kept_buffers = buffers.start_exchange(fed_.micro_batches);
      const auto squared_norm = trainee.updater.finish_reduction();
      kept_buffers.wait();
      return tally_.finish(squared_norm);
    }();
    auto result = trainee.updater.judge(tallied);
    result.lr = trainee.lr();
    result.metrics = tallied.metrics();
    settle(result, tallied);
    return result;
  }

  /// Since `reduce`, the user may have changed the gradients or asked to skip.
  UpdateResult confirm(Attached& trainee) {
    require_whole_pass(trainee);
    const Place place(group_, update_place);
    auto result = *trainee.reduced;
    start_tally({});
    const auto tallied = tally_.finish(trainee.updater.measure_again());
    trainee.updater.set_norm(result, tallied.passenger);
    settle(result, tallied);
    return result;
  }

  void write_down(Attached& trainee, const UpdateResult& result, std::int64_t tokens) {
    if (!has_updated()) {
      record_.loss = result.loss;
      record_.lr = result.lr;
      record_.tokens = tokens;
    }
    if (trainees.size() > 1) {
      log(trainee.name + "/loss", result.loss);
      log(trainee.name + "/lr", result.lr);
    }
    if (!result.applied()) log(trainees.size() > 1 ? trainee.name + "/skipped" : "skipped", 1);
    if (group_.is_main()) warn_of_skip(trainee, result);
  }

  void warn_of_skip(Attached& trainee, const UpdateResult& result) const {
    if (result.skip == Skip::no_weight && !std::exchange(trainee.warned_of_no_weight, true)) {
      warn(
          "{}: step {} is skipped, as any like it will be, since no backward had any weight; if that is a "
          "mistake, call step.backward_mean or step.backward_sum with the count of samples or tokens",
          trainee.name, number());
    }
    if (result.skip == Skip::non_finite && options_.precision != Precision::fp16) {
      warn("{}: step {} is skipped, since its loss is {} and its gradient norm {}", trainee.name, number(),
           result.loss, result.grad_norm);
    }
  }

  Group group_;
  const RunOptions& options_;
  Tally tally_;

  FedStep fed_{};
  StepRecord record_{};
  std::int64_t passes_ = 0;
  std::int64_t updates_ = 0;
  bool in_pass_ = false;
  bool pass_left_early_ = false;
  std::int64_t micro_batch_ = -1;  ///< Among the whole step's.
  std::optional<Autocast> autocast_;
};

}  // namespace lockstep::detail
