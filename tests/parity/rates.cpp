#include <lockstep/plan/detail/schedule_clock.hpp>
#include <lockstep/train/loss_scaler.hpp>

#include <algorithm>
#include <cmath>
#include <map>

#include "parity/vectors.hpp"

namespace parity::rates {
using namespace lockstep;

void check_close(double ours, const Json& theirs, double peak) {
  const auto recorded = theirs.get<double>();
  CAPTURE(ours, recorded);
  CHECK(std::abs(ours - recorded) <= 1e-12 * std::abs(recorded) + 1e-15 * peak);
}

const std::map<std::string, Curve>& curves() {
  static const std::map<std::string, Curve> by_name{{"linear", Curve::linear},
                                                    {"cosine", Curve::cosine},
                                                    {"cos", Curve::cosine},
                                                    {"1-sqrt", Curve::one_minus_sqrt},
                                                    {"minus_sqrt", Curve::one_minus_sqrt},
                                                    {"exponential", Curve::exponential}};
  return by_name;
}

/// A schedule of Transformers or PyTorch, in our terms.
struct Ported {
  std::string kind;
  Json params;
  std::int64_t warmup = params.value("num_warmup_steps", std::int64_t{0});
  std::int64_t total = params.value("num_training_steps", params.value("total_steps", std::int64_t{0}));
  double peak = params.value("base_lr", params.value("max_lr", 1.0));

  /// Mistakes that our types have no way to write.
  bool is_unwritable() const {
    for (const auto* key : {"warmup_type", "decay_type", "anneal_strategy"}) {
      if (!curves().contains(params.value(key, "linear"))) return true;
    }
    return kind == "cosine_with_min_lr" && !params.contains("min_lr") && !params.contains("min_lr_rate");
  }

  Curve curve(const char* key, const char* otherwise) const {
    return curves().at(params.value(key, otherwise));
  }

  /// Without `linear_end`, the total is the length of the run, which a warmup may outlast.
  LrSchedule schedule(std::optional<Amount> linear_end = {}) const {
    const auto rise = updates(warmup);
    if (kind == "constant") return constant();
    if (kind == "constant_with_warmup") return constant({.warmup = rise});
    if (kind == "linear") return linear({.warmup = rise, .end = linear_end});
    if (kind == "noam") return noam({.model_size = count(params, "d_model"), .warmup = rise});
    if (kind == "cosine_with_restarts")
      return cosine({.warmup = rise, .cycles = params.value("num_cycles", 1.0)});
    if (kind == "cosine" || kind == "cosine_with_min_lr") {
      return cosine({.warmup = rise,
                     .min_lr = params.value("min_lr", 0.0),
                     .min_factor = params.value("min_lr_rate", 0.0),
                     .cycles = 2 * params.value("num_cycles", 0.5),
                     .restart = Restart::smooth});
    }
    if (kind == "polynomial") {
      return polynomial(
          {.warmup = rise, .min_lr = params.value("lr_end", 1e-7), .power = params.value("power", 1.0)});
    }
    if (kind == "inverse_sqrt") {
      if (params.value("timescale", Json()).is_null()) return inverse_sqrt({.warmup = rise});
      return inverse_sqrt({.warmup = rise, .timescale = updates(count(params, "timescale"))});
    }
    if (kind == "warmup_stable_decay") {
      return warmup_stable_decay({.warmup = rise,
                                  .decay = updates(count(params, "num_decay_steps")),
                                  .min_factor = params.value("min_lr_ratio", 0.0),
                                  .warmup_from = params.value("min_lr_ratio", 0.0),
                                  .warmup_curve = curve("warmup_type", "linear"),
                                  .decay_curve = curve("decay_type", "cosine")});
    }
    REQUIRE(kind == "one_cycle");
    return one_cycle(
        {.warmup = fraction(params.value("pct_start", 0.3)),
         .end = updates(total),
         .start_divisor = params.value("div_factor", 25.0),
         .final_divisor = params.value("final_div_factor", 1e4),
         .curve = curve("anneal_strategy", "cos"),
         .three_phase = params.value("three_phase", false),
         .momentum = MomentumRange{params.value("base_momentum", 0.85), params.value("max_momentum", 0.95)}});
  }

  detail::ScheduleClock after(std::int64_t steps) const {
    detail::ScheduleClock clock(schedule(), {.extent = RunExtent{.updates = total}});
    clock.require_peak(peak);
    if (steps > 0) clock.step({.updates = steps});
    return clock;
  }

  std::int64_t last_step() const { return kind == "one_cycle" ? total - 1 : std::max(total, warmup); }

  /// Past its end the peer's cosine climbs again and its one cycle runs on. Ours keep their last rate.
  bool peer_misbehaves_at(std::int64_t step) const {
    if (kind == "one_cycle") return step > last_step();
    return kind.starts_with("cosine") && (total <= warmup ? step >= warmup : step > total) &&
           (kind != "cosine_with_restarts" || step == warmup);
  }
};

TEST_CASE("the schedules give the rates of Transformers and PyTorch", "[parity]") {
  for_each_case("lr_schedules", [](const Json& inputs, const Json& expected) {
    const Ported ported{inputs.at("kind"), inputs.at("params")};
    if (ported.is_unwritable()) {
      CHECK(expected.is_null());
      return;
    }
    if (expected.is_null()) {
      const bool empty_phase = ported.kind == "one_cycle" && inputs.at("error_type") == "ZeroDivisionError";
      if (empty_phase || ported.params.value("lr_end", -1.0) == ported.peak) {
        CHECK(std::isfinite(ported.after(0).rate(ported.peak)));
      } else {
        CHECK_THROWS_AS(ported.after(0), OptionError);
      }
      return;
    }
    const auto steps = inputs.at("steps").get<Counts>();
    for (std::size_t i = 0; i < steps.size(); ++i) {
      CAPTURE(steps[i]);
      const auto clock = ported.after(steps[i]);
      const auto rate = clock.rate(ported.peak);
      if (ported.peer_misbehaves_at(steps[i])) {
        CHECK(rate == ported.after(ported.last_step()).rate(ported.peak));
      } else if (expected.at("lr").at(i).is_null()) {  // The peer divides by the length of an empty phase.
        CHECK(steps[i] >= count(expected, "raises_at_step"));
        CHECK(rate >= 0);
        CHECK(rate <= ported.peak);
      } else {
        check_close(rate, expected.at("lr").at(i), ported.peak);
        if (clock.momentum()) check_close(*clock.momentum(), expected.at("momentum").at(i), 1);
      }
    }
  });
}

LrSchedule port_megatron(const Json& inputs) {
  const auto style = inputs.at("style").get<std::string>();
  const auto warmup = samples(count(inputs, "warmup_samples"));
  const auto end = samples(count(inputs, "decay_samples"));
  const auto min_lr = number(inputs, "min_lr");
  const auto from = number(inputs, "init_lr") / number(inputs, "max_lr");
  if (style == "constant") return constant({.warmup = warmup, .warmup_from = from});
  if (style == "linear") return linear({.warmup = warmup, .end = end, .min_lr = min_lr, .warmup_from = from});
  if (style == "cosine") return cosine({.warmup = warmup, .end = end, .min_lr = min_lr, .warmup_from = from});
  if (style == "inverse-square-root") {
    if (warmup.count != 0 || from > 1) {
      return inverse_sqrt({.warmup = warmup, .end = end, .min_lr = min_lr, .warmup_from = from});
    }
    return inverse_sqrt({.warmup = samples(1), .end = end, .min_lr = min_lr, .warmup_from = 1});
  }
  REQUIRE(style == "WSD");
  return warmup_stable_decay({.warmup = warmup,
                              .decay = samples(count(inputs, "wsd_decay_samples")),
                              .end = end,
                              .min_lr = min_lr,
                              .warmup_from = from,
                              .decay_curve = curves().at(inputs.at("wsd_style"))});
}

TEST_CASE("the schedules give the rates of Megatron", "[parity]") {
  for_each_case("lr_megatron", [](const Json& inputs, const Json& expected) {
    const auto peak = number(inputs, "max_lr");
    const auto rate_after = [&](std::int64_t consumed) {
      detail::ScheduleClock clock(port_megatron(inputs), {});
      clock.require_peak(peak);
      if (consumed > 0) clock.step({.updates = 1, .samples = consumed});
      return clock.rate(peak);
    };
    const bool is_wsd = inputs.at("style") == "WSD";
    if (expected.is_null()) {
      // Our constant has no end or minimum to get wrong, and our decay needs no second option to name it.
      const bool unwritable =
          inputs.at("style") == "constant" || (is_wsd && inputs.at("wsd_decay_samples").is_null());
      if (!unwritable) CHECK_THROWS_AS(rate_after(0), OptionError);
      return;
    }
    const auto warmup = count(inputs, "warmup_samples");
    const bool overlaps =
        is_wsd && count(inputs, "decay_samples") - count(inputs, "wsd_decay_samples") < warmup;
    const auto counts = inputs.at("samples").get<Counts>();
    for (std::size_t i = 0; i < counts.size(); ++i) {
      CAPTURE(counts[i]);
      if (overlaps && counts[i] == warmup) continue;  // Warmup to Megatron; decay to Transformers and to us.
      check_close(rate_after(counts[i]), expected.at(i), peak);
    }
  });
}

TEST_CASE("the scheduler's clock moves like Accelerate's AcceleratedScheduler", "[parity]") {
  for_each_case("accelerated_scheduler", [](const Json& inputs, const Json& expected) {
    const Ported ported{inputs.at("kind"), inputs.at("params")};
    if (expected.is_null()) {
      CHECK(inputs.at("error_type") == "ZeroDivisionError");
      return;
    }
    const bool with_optimizer = flag(inputs, "step_with_optimizer");
    const bool per_process = with_optimizer && !flag(inputs, "split_batches");
    // The total is on the schedule's own clock. One within the warmup is a run that is already over.
    const auto end = ported.total > ported.warmup ? std::optional(updates(ported.total)) : std::nullopt;
    detail::ScheduleClock clock(ported.schedule(end),
                                {.layout = {0, inputs.at("num_processes").get<int>()},
                                 .clock = per_process ? LrClock::per_process : LrClock::updates,
                                 .extent = RunExtent{.updates = 0}});
    check_close(clock.rate(ported.peak), expected.at("initial_lr"), ported.peak);
    const auto accumulation = count(inputs, "gradient_accumulation");
    const auto skipped = inputs.at("skipped_updates").get<Counts>();
    const auto peer_steps = expected.at("scheduler_step").get<Counts>();
    for (std::int64_t micro_step = 0; micro_step < count(inputs, "micro_steps"); ++micro_step) {
      CAPTURE(micro_step);
      const bool overflow = std::count(skipped.begin(), skipped.end(), micro_step / accumulation) > 0;
      clock.step({.updates = 1}, !with_optimizer                        ? WorkOutcome::applied
                                 : (micro_step + 1) % accumulation != 0 ? WorkOutcome::accumulating
                                 : overflow                             ? WorkOutcome::skipped
                                                                        : WorkOutcome::applied);
      const auto i = static_cast<std::size_t>(micro_step);
      if (ported.peer_misbehaves_at(clock.count())) {
        CHECK(clock.rate(ported.peak) == ported.after(ported.last_step()).rate(ported.peak));
      } else if (i >= peer_steps.size()) {
        CHECK(micro_step >= count(expected, "raises_at_micro_step"));
      } else {
        CHECK(clock.count() == peer_steps[i]);
        check_close(clock.rate(ported.peak), expected.at("lr").at(i), ported.peak);
      }
    }
  });
}

TEST_CASE("the loss scale moves like PyTorch's GradScaler", "[parity]") {
  for_each_case("grad_scaler", [](const Json& inputs, const Json& expected) {
    const LossScalerOptions options{.initial_scale = number(inputs, "init_scale"),
                                    .growth_factor = number(inputs, "growth_factor"),
                                    .backoff_factor = number(inputs, "backoff_factor"),
                                    .growth_interval = count(inputs, "growth_interval"),
                                    .min_scale = 0};
    if (expected.is_null()) {
      CHECK_THROWS_AS(LossScaler(options), OptionError);
      return;
    }
    LossScaler scaler(options);
    const auto pattern = inputs.at("pattern").get<std::string>();
    for (std::size_t step = 0; step < pattern.size(); ++step) {
      CAPTURE(step);
      const bool overflowed = pattern[step] != '.';
      scaler.update(overflowed);
      CHECK(overflowed == expected.at("skipped").at(step).get<bool>());
      CHECK(scaler.scale() == expected.at("scale").at(step).get<double>());
      CHECK(scaler.state().good_steps == expected.at("growth_tracker").at(step).get<std::int64_t>());
    }
  });
}

}  // namespace parity::rates
