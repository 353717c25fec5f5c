#pragma once

#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/random/detail/generators.hpp>
#include <lockstep/train/detail/control_message.hpp>
#include <lockstep/train/detail/pass_results.hpp>
#include <lockstep/train/detail/totals.hpp>
#include <lockstep/train/detail/update_settings.hpp>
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

/// What the models of one loop share: its phase, the step under way, and the metrics and requests that the
/// next control message will carry. It checks that calls come in an order that means the same on any layout.
class StepState {
 public:
  StepState(const Group& group, const UpdateSettings& settings)
      : group_(group), who_(settings.who), seed_(settings.seed), results_(group) {}

  Phase phase() const { return phase_; }
  bool in_loop() const { return phase_ != Phase::outside_loop && phase_ != Phase::broken; }
  bool in_step() const { return in_loop() && phase_ != Phase::between_steps; }
  const StepInfo& info() const { return info_; }
  /// The passes begun in this step.
  std::int64_t passes() const { return passes_; }
  /// The updates completed in this step, applied or not.
  std::int64_t updates() const { return updates_; }

  /// True if the step under way, or the one that was dropped, has come to an optimizer.
  bool has_begun_update() const { return has_begun_update_; }

  /// A checksum of state that the ranks may or may not share, for the next update to compare. 0 if unknown.
  void set_own_checksum(std::uint32_t checksum) { own_checksum_ = checksum; }
  bool own_states_differ() const { return own_states_differ_; }

  void require_outside_loop() const {
    require<UsageError>(
        !in_loop(), "{}: steps() was called inside the loop over its steps; one loop runs at a time", who_);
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

  /// Notes that the run has parts, which any pass may change.
  void note_parts() { has_parts_ = true; }
  bool has_parts() const { return has_parts_; }

  void require_not_broken() const {
    require<UsageError>(
        phase_ != Phase::broken,
        "{}: {} are ahead of the run's progress and the step would be applied twice; make a new Run, which "
        "resumes from the last checkpoint",
        who_,
        has_parts_ && updates_ == 0
            ? fmt::format("step {} was left after a pass had begun, so its parts", info_.number)
            : fmt::format("an exception left step {} after its update began, so the weights", info_.number));
  }

  /// Keys the generators from the next step on. With none, they are left alone.
  void set_seed(std::optional<std::uint64_t> seed) { seed_ = seed; }

  void begin_step(const StepInfo& info) {
    info_ = info;
    phase_ = Phase::between_passes;
    passes_ = updates_ = 0;
    has_begun_update_ = false;
    skip_before_step_ = requested_.skip;
    results_.clear();
    repeats_ = false;
    logged_.clear();
    metrics_.clear();
    note_step(group_, info.number);
    rekey(Purpose::step, 0);
  }

  void require_complete() const {
    require_no_failed_update();
    require<UsageError>(updates_ > 0,
                        "{}: step {} ended with no update; call step.update() after the loop over its "
                        "micro-batches, even in a step that you skip with step.skip_update()",
                        who_, info_.number);
    require<UsageError>(!results_.has_rows(),
                        "{}: step {} gathered rows that nothing took; call step.totals() after the pass",
                        who_, info_.number);
    require<UsageError>(!results_.has_metrics(),
                        "{}: step {} added metrics after its last update, which would have "
                        "carried them; add them before it, or use step.log",
                        who_, info_.number);
  }

  void end_step() noexcept {
    phase_ = Phase::between_steps;
    has_begun_update_ = false;
  }

  void begin_pass() {
    require_no_failed_update();
    require<UsageError>(phase_ != Phase::in_pass,
                        "{}: loops over a step's micro-batches cannot be nested; write one after the other",
                        who_);
    require<UsageError>(in_step(), "{}: step {} has ended; iterate a step inside the loop over the steps",
                        who_, info_.number);
    phase_ = Phase::in_pass;
    if (!std::exchange(repeats_, false)) keyed_pass_ = passes_;
    ++passes_;
    results_.begin_pass();
  }

  void repeat_pass() {
    require<UsageError>(passes_ > 0 && phase_ != Phase::in_pass,
                        "{}: step {} has no pass to repeat; iterate it to its end first", who_, info_.number);
    repeats_ = true;
  }

  /// `index` counts the micro-batches of all ranks.
  void begin_micro_batch(std::int64_t index) {
    micro_batch_ = index;
    rekey(Purpose::micro_batch, keyed_pass_, index);
  }

  std::int64_t micro_batch(std::string_view call) const {
    require<UsageError>(phase_ == Phase::in_pass,
                        "{}: {} belongs inside the loop over a step's micro-batches", who_, call);
    return micro_batch_;
  }

  void end_pass(bool complete) {
    phase_ = complete ? Phase::between_passes : Phase::pass_left_early;
    if (!complete) results_.drop_pass();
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
    require_complete_pass();
    const ActivityScope activity(group_, "the totals of a pass");
    MetricTotals metrics;
    auto totals = results_.total(info_.number, metrics);
    log_and_count(metrics);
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

  /// The step's metrics that have been totalled.
  const MetricTotals& metrics() const { return metrics_; }
  void count(const MetricTotals& metrics) { add_totals(metrics_, metrics); }

  void log(std::string_view name, double value) { logged_.emplace_back(metric_name(name), value); }

  void request_skip() { requested_.skip = true; }
  void request_stop() { requested_.stop = true; }
  void request_interrupt() { requested_.interrupt = true; }
  void request_save() { requested_.save = true; }
  bool skip_requested() const { return requested_.skip; }
  /// The requests of any rank to stop, interrupt or save, as of the latest update.
  const Requests& agreed() const { return agreed_; }
  /// For requests that the ranks have shared outside an update.
  void agree(const Requests& requests) {
    agreed_.stop |= requests.stop;
    agreed_.interrupt |= requests.interrupt;
    agreed_.save |= requests.save;
  }
  bool take_save_request() { return std::exchange(agreed_.save, false); }

  void require_no_failed_update() const {
    require<UsageError>(
        phase_ != Phase::in_reduction && phase_ != Phase::in_optimizer,
        "an update of step {} failed halfway; let its error end the program, and resume from a checkpoint",
        info_.number);
  }

  void require_complete_pass() const {
    require_no_failed_update();
    require<UsageError>(
        phase_ != Phase::in_pass,
        "{}: update, reduce and totals come once, after the loop over a step's micro-batches; "
        "move the call out of that loop",
        who_);
    require<UsageError>(phase_ != Phase::pass_left_early,
                        "{}: the loop over the micro-batches of step {} was left early, which would drop "
                        "different samples on each layout; use continue to leave one out",
                        who_, info_.number);
    require<UsageError>(in_step(), "{}: step {} has ended; update a step inside the loop over the steps",
                        who_, info_.number);
  }

  /// Adds the step's place, its metrics and this rank's requests to a model's `message`.
  void begin_reduction(ControlMessage& message) {
    phase_ = Phase::in_reduction;
    message.step = info_.number;
    message.update = updates_;
    message.pass = passes_;
    message.own_state = own_checksum_;
    message.requests = std::exchange(requested_, {});
    message.metrics = results_.take_metrics();
  }

  void end_reduction(const ControlTotals& totals) {
    require<UsageError>(!totals.passes_differ,
                        "{}: in step {} some ranks went over their micro-batches more often than others, so "
                        "the result would depend on the layout; make every pass on all ranks",
                        who_, info_.number);
    agree(totals.requests);
    own_states_differ_ = totals.own_states_differ.value_or(own_states_differ_);
    log_and_count(totals.metrics);
    phase_ = Phase::between_passes;
  }

  void begin_optimizer() {
    phase_ = Phase::in_optimizer;
    has_begun_update_ = true;
  }
  void end_optimizer() { phase_ = Phase::between_passes; }

  void count_update() { ++updates_; }

 private:
  void log_and_count(const MetricTotals& metrics) {
    for (const auto& [name, total] : metrics) log(name, total.value());
    count(metrics);
  }

  void rekey(Purpose purpose, std::integral auto... parts) const {
    if (seed_)
      rekey_default_generators(derive_seed(*seed_, purpose, info_.number - 1, parts...), group_.device());
  }

  Group group_;
  const char* who_;
  std::optional<std::uint64_t> seed_;
  PassResults results_;
  bool has_parts_ = false;
  Phase phase_ = Phase::outside_loop;
  Requests requested_;
  Requests agreed_;
  bool skip_before_step_ = false;
  std::uint32_t own_checksum_ = 0;
  bool own_states_differ_ = false;
  bool has_begun_update_ = false;

  StepInfo info_;
  std::int64_t passes_ = 0;
  std::int64_t updates_ = 0;
  std::int64_t micro_batch_ = 0;
  std::int64_t keyed_pass_ = 0;  ///< The pass whose generator keys this one has.
  bool repeats_ = false;
  std::vector<std::pair<std::string, double>> logged_;
  MetricTotals metrics_;
};

}  // namespace lockstep::detail
