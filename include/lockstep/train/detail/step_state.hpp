#pragma once

#include <lockstep/comm/detail/channel.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/train/detail/control.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/detail/pass_results.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/core/Tensor.h>
#include <c10/util/FunctionRef.h>
#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <concepts>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// Where a rank is in its loop. A call that throws halfway leaves its phase standing, and later calls refuse
/// it.
enum class Phase {
  outside_loop,
  between_steps,
  between_passes,   ///< In a step, outside the loop over its micro-batches.
  in_pass,          ///< In that loop.
  pass_left_early,  ///< By `break` or an exception.
  in_reduction,     ///< The collectives of an update are under way.
  in_optimizer,     ///< The weights are being changed.
  broken,           ///< The loop ended with the weights ahead of the run's progress.
};

struct StepInfo {
  std::int64_t number = 0;                      ///< From 1.
  std::optional<std::int64_t> micro_batches{};  ///< Over all ranks. None: each rank has any number.
  std::int64_t samples = 0;
  std::optional<std::int64_t> tokens{};  ///< None: the sum of the weights given to backward.
};

/// What the models of one loop share: its phase, the step under way, and the metrics and requests that the
/// next control message will carry. It checks that calls come in an order that means the same on any layout.
class StepState {
 public:
  /// With a `seed`, the default generators are keyed by step, pass and micro-batch.
  StepState(const Group& group, std::optional<std::uint64_t> seed)
      : group_(group), seed_(seed), control_(group, ControlCollective::Via::step_channel), results_(group) {}

  Phase phase() const { return phase_; }
  bool in_loop() const { return phase_ != Phase::outside_loop && phase_ != Phase::broken; }
  bool in_step() const { return in_loop() && phase_ != Phase::between_steps; }
  const StepInfo& info() const { return info_; }
  /// Those begun in this step.
  std::int64_t passes() const { return passes_; }
  /// Those completed in this step, applied or not.
  std::int64_t updates() const { return updates_; }

  void require_outside_loop() const {
    require<UsageError>(!in_loop(),
                        "Run: steps() was called inside the loop over its steps; one loop runs at a time");
  }

  void enter_loop() {
    phase_ = Phase::between_steps;
    agreed_ = {};
  }

  /// A step that is still open is dropped, which is sound only if it has changed nothing.
  void leave_loop() noexcept {
    const bool changed =
        in_step() && (updates_ > 0 || phase_ == Phase::in_optimizer || (has_parts_ && passes_ > 0));
    if (in_step()) requested_.skip = skip_before_step_;
    phase_ = changed ? Phase::broken : Phase::outside_loop;
  }

  /// Any pass may change them.
  void note_parts() { has_parts_ = true; }
  bool has_parts() const { return has_parts_; }

  void require_not_broken() const {
    require<UsageError>(
        phase_ != Phase::broken,
        "Run: {} are ahead of the run's progress and the step would be applied twice; make a new Run, which "
        "resumes from the last checkpoint",
        has_parts_ && updates_ == 0
            ? fmt::format("step {} was left after a pass had begun, so its parts", info_.number)
            : fmt::format("an exception left step {} after its update began, so the weights", info_.number));
  }

  void begin_step(const StepInfo& info) {
    info_ = info;
    phase_ = Phase::between_passes;
    passes_ = updates_ = 0;
    skip_before_step_ = requested_.skip;
    results_.clear();
    repeats_ = false;
    logged_.clear();
    note_step(group_, info.number);
    rekey(Purpose::step, 0);
  }

  void require_complete() const {
    require_no_failed_update();
    require<UsageError>(updates_ > 0,
                        "Run: step {} ended with no update; call step.update() after the loop over its "
                        "micro-batches, even in a step that you skip with step.skip_update()",
                        info_.number);
    require<UsageError>(!results_.has_rows(),
                        "Run: step {} gathered rows that nothing took; call step.totals() after the pass",
                        info_.number);
    require<UsageError>(!results_.has_metrics(),
                        "Run: step {} added metrics after its last update, which would have "
                        "carried them; add them before it, or use step.log",
                        info_.number);
  }

  void end_step() noexcept { phase_ = Phase::between_steps; }

  void begin_pass() {
    require_no_failed_update();
    require<UsageError>(phase_ != Phase::in_pass,
                        "Run: loops over a step's micro-batches cannot be nested; write one after the other");
    require<UsageError>(in_step(), "Run: step {} has ended; iterate a step inside the loop over the steps",
                        info_.number);
    phase_ = Phase::in_pass;
    if (!std::exchange(repeats_, false)) keyed_pass_ = passes_;
    ++passes_;
    results_.begin_pass();
  }

  void repeat_pass() {
    require<UsageError>(passes_ > 0 && phase_ != Phase::in_pass,
                        "Run: step {} has no pass to repeat; iterate it to its end first", info_.number);
    repeats_ = true;
  }

  /// `index` counts the micro-batches of all ranks.
  void begin_micro_batch(std::int64_t index) {
    micro_batch_ = index;
    rekey(Purpose::micro_batch, keyed_pass_, index);
  }

  std::int64_t micro_batch(std::string_view call) const {
    require<UsageError>(phase_ == Phase::in_pass,
                        "Run: {} belongs inside the loop over a step's micro-batches", call);
    return micro_batch_;
  }

  void end_pass(bool whole) {
    phase_ = whole ? Phase::between_passes : Phase::pass_left_early;
    if (!whole) results_.drop_pass();
    rekey(Purpose::step, passes_);
  }

  void add_metric(std::string_view name, Aggregation aggregation, const Number& value, const Number& weight) {
    require_weight(weight.value());
    results_.add({metric_name(name), {micro_batch("adding a metric"), aggregation, value, weight}});
  }

  void gather(std::string_view name, const at::Tensor& rows) {
    results_.gather(name, micro_batch("gather"), rows);
  }

  /// Collective.
  StepTotals totals() {
    require_whole_pass();
    const ActivityScope activity(group_, "the totals of a pass");
    auto totals = results_.total(info_.number);
    for (const auto& [name, value] : totals.metrics) log(name, value);
    return totals;
  }

  /// Values for the step's record, in the order in which they came. Of two with one name, the later counts.
  std::vector<std::pair<std::string, double>> logged() const {
    std::vector<std::pair<std::string, double>> latest;
    std::set<std::string_view> seen;
    for (auto it = logged_.rbegin(); it != logged_.rend(); ++it) {
      if (seen.insert(it->first).second) latest.push_back(*it);
    }
    std::reverse(latest.begin(), latest.end());
    return latest;
  }

  void log(std::string_view name, double value) { logged_.emplace_back(metric_name(name), value); }

  void request_skip() { requested_.skip = true; }
  void request_stop() { requested_.stop = true; }
  void request_interrupt() { requested_.interrupt = true; }
  bool skip_requested() const { return requested_.skip; }
  /// Whether any rank has asked to stop or interrupt this loop, as far as its updates have told.
  const Requests& agreed() const { return agreed_; }

  void require_no_failed_update() const {
    require<UsageError>(
        phase_ != Phase::in_reduction && phase_ != Phase::in_optimizer,
        "an update of step {} failed halfway; let its error end the program, and resume from a checkpoint",
        info_.number);
  }

  void require_whole_pass() const {
    require_no_failed_update();
    require<UsageError>(
        phase_ != Phase::in_pass,
        "Run: update, reduce and totals come once, after the loop over a step's micro-batches; "
        "move the call out of that loop");
    require<UsageError>(phase_ != Phase::pass_left_early,
                        "Run: the loop over the micro-batches of step {} was left early, which would drop "
                        "different samples on each layout; use continue to leave one out",
                        info_.number);
    require<UsageError>(in_step(), "Run: step {} has ended; update a step inside the loop over the steps",
                        info_.number);
  }

  /// Collective. Calls `start_gradients`, sends a model's `message` with the metrics and requests behind its
  /// buckets, and calls `finish_gradients`, which returns their squared norm on the device.
  ControlTotals reduce(ControlMessage message, c10::function_ref<void()> start_gradients,
                       c10::function_ref<at::Tensor()> finish_gradients) {
    const ActivityScope activity(group_, update_activity);
    DeviceTimer timer(group_.device());
    phase_ = Phase::in_reduction;
    message.step = info_.number;
    message.update = updates_;
    message.pass = passes_;
    message.requests = std::exchange(requested_, {});
    message.metrics = results_.take_metrics();
    start_gradients();
    control_.start(std::move(message));
    const auto squared_norm = finish_gradients();
    timer.stop();
    auto totals = control_.finish(squared_norm);
    seconds_in_reductions_ += timer.seconds();
    if (totals.passes_differ && seed_ && group_.is_main() && !std::exchange(warned_of_passes_, true)) {
      warn(
          "in step {} some ranks went over their micro-batches more often than others, so random numbers "
          "depend on the layout; make every pass on all ranks",
          info_.number);
    }
    agreed_.stop |= totals.requests.stop;
    agreed_.interrupt |= totals.requests.interrupt;
    for (const auto& [name, value] : totals.metrics) log(name, value);
    phase_ = Phase::between_passes;
    return totals;
  }

  /// `name` is collective, and says which samples a micro-batch has.
  void name_samples_with(std::function<std::string(std::int64_t)> name) { name_samples_ = std::move(name); }

  /// Collective. For a message: which micro-batch first had a loss that is not finite, if any.
  std::string find_non_finite(const ControlTotals& totals) const {
    for (const auto& [micro_batch, loss] : totals.losses) {
      if (!std::isfinite(loss))
        return fmt::format(" (from micro-batch {}{})", micro_batch,
                           name_samples_ ? ", with " + name_samples_(micro_batch) : "");
    }
    return {};
  }

  /// Runs the part of an update that changes the weights.
  void change_weights(c10::function_ref<void()> change) {
    phase_ = Phase::in_optimizer;
    change();
    phase_ = Phase::between_passes;
  }

  void count_update() { ++updates_; }
  double seconds_in_reductions() const { return seconds_in_reductions_; }

 private:
  void rekey(Purpose purpose, std::integral auto... parts) const {
    if (seed_)
      rekey_default_generators(derive_seed(*seed_, purpose, info_.number - 1, parts...), group_.device());
  }

  Group group_;
  std::optional<std::uint64_t> seed_;
  ControlCollective control_;
  PassResults results_;
  bool has_parts_ = false;
  std::function<std::string(std::int64_t)> name_samples_;
  Phase phase_ = Phase::outside_loop;
  Requests requested_;
  Requests agreed_;
  bool skip_before_step_ = false;
  bool warned_of_passes_ = false;
  double seconds_in_reductions_ = 0;

  StepInfo info_;
  std::int64_t passes_ = 0;
  std::int64_t updates_ = 0;
  std::int64_t micro_batch_ = 0;
  std::int64_t keyed_pass_ = 0;  ///< Whose generators this pass has.
  bool repeats_ = false;
  std::vector<std::pair<std::string, double>> logged_;
};

}  // namespace lockstep::detail
