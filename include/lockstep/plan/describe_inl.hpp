#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/plan/describe.hpp>
#include <lockstep/plan/detail/schedule_clock.hpp>
#include <lockstep/plan/lr_schedule.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <string>
#include <vector>

namespace lockstep {
namespace detail {

/// The rate of any step of a run in which no update is skipped.
class RateForecast {
 public:
  RateForecast(const DescribeOptions& options, const RunExtent& extent)
      : plan_(options.plan),
        clock_(options.schedule, {.extent = extent}),
        peak_(options.lr),
        tokens_per_sample_(options.tokens_per_sample.value_or(0)) {
    clock_.require_peak(peak_);
    require(tokens_per_sample_ > 0 || !clock_.counts(Unit::tokens),
            "describe_run: the schedule counts tokens; give tokens_per_sample");
    for (auto upper = *extent.updates; warmup_steps_ < upper;) {
      const auto middle = warmup_steps_ + (upper - warmup_steps_) / 2;
      if (clock_.warming_up(work_before(middle))) {
        warmup_steps_ = middle + 1;
      } else {
        upper = middle;
      }
    }
  }

  std::int64_t warmup_steps() const { return warmup_steps_; }

  double at(std::int64_t step) {
    clock_.restore(
        {.applied = work_before(step), .ticks = step, .at_warmup_end = work_before(warmup_steps_)});
    return clock_.rate(peak_);
  }

 private:
  AppliedWork work_before(std::int64_t step) const {
    const auto samples = plan_.after_steps(step).samples;
    return {step, samples, add_product(0, samples, tokens_per_sample_)};
  }

  StepPlan plan_;
  ScheduleClock clock_;
  double peak_;
  std::int64_t tokens_per_sample_;
  std::int64_t warmup_steps_ = 0;
};

inline std::string count_or_range(std::int64_t least, std::int64_t most) {
  return least == most ? fmt::format("{}", least) : fmt::format("{}-{}", least, most);
}

inline std::string describe_stages(const DescribeOptions& options, const StepPlan& plan, std::int64_t steps) {
  constexpr std::size_t most_rows = 16;
  constexpr auto row = "  {:<23} {:>14} {:>9} {:>14} {:>9}\n";
  const auto& stages = options.plan.batch.stages();
  const auto reached = options.plan.batch.stage_at(plan.after_steps(steps - 1).samples) + 1;
  auto text = fmt::format(row, "steps", "from sample", "batch", "micro-batches", "per rank");
  for (std::size_t stage = 0; stage < reached; ++stage) {
    if (reached > most_rows && stage == most_rows / 2) {
      text += fmt::format("  ... {} more stages\n", reached - most_rows);
      stage = reached - most_rows / 2;
    }
    const auto first = *plan.reaching(samples(stages[stage].from));
    const auto last = stage + 1 < reached ? plan.reaching(samples(stages[stage + 1].from))->steps : steps;
    if (first.steps == last) continue;
    const auto size = stages[stage].size;
    const auto micro_batches = divide_up(size, options.micro_batch.value_or(size));
    text += fmt::format(
        row, count_or_range(first.steps + 1, last), first.samples, size, micro_batches,
        count_or_range(micro_batches / options.world_size, divide_up(micro_batches, options.world_size)));
  }
  if (reached < stages.size()) {
    text += fmt::format("  The run ends before the batch reaches {}.\n", stages.back().size);
  }
  return text;
}

inline std::string describe_epochs(const StepPlan& plan, const Progress& end) {
  const auto first = plan.reaching(epochs(1));
  if (!first) return "Epochs: none, since the data has no size\n";
  return fmt::format("Epochs: {} whole and {} steps more; the first takes {} steps and {} samples\n",
                     end.epoch, end.steps_in_epoch, first->steps, first->samples);
}

/// A bar chart of a value from the first step to the last.
inline std::string plot(std::int64_t steps, auto&& value_at) {
  constexpr std::int64_t width = 64;
  constexpr int height = 8;
  std::vector<double> values;
  values.reserve(width);
  for (std::int64_t column = 0; column < width; ++column) {
    values.push_back(value_at(column == width - 1 ? steps - 1 : share_of(steps, column, width).begin));
  }
  const auto top = *std::max_element(values.begin(), values.end());
  std::string text;
  for (int level = height; level >= 1; --level) {
    auto line =
        fmt::format("{:>11} |", level % (height / 2) == 0 ? fmt::format("{:.5g}", top * level / height) : "");
    for (const auto value : values) {
      const auto fill = (top > 0 ? value / top : 0) * height - (level - 1);
      line += fill >= 0.75 ? '#' : fill >= 0.25 ? '.' : ' ';
    }
    text += line.substr(0, line.find_last_not_of(' ') + 1) + '\n';
  }
  return text + fmt::format("{:>11} +{:-<{}}\n{:>13}step 1{:>{}}\n", 0, "", width, "", steps, width - 6);
}

}  // namespace detail

LOCKSTEP_INLINE std::string describe_run(const DescribeOptions& options) {
  using detail::require;
  require(options.world_size >= 1, "describe_run: world_size is {}; give 1 or more", options.world_size);
  require(options.micro_batch.value_or(1) >= 1, "describe_run: micro_batch is {}; give 1 or more",
          options.micro_batch.value_or(1));
  require(options.lr >= 0 && std::isfinite(options.lr), "describe_run: lr is {}; give 0 or more", options.lr);
  const StepPlan plan(options.plan);
  const auto extent = plan.extent(options.length, options.tokens_per_sample);
  require(extent.updates.has_value(), "describe_run: cannot tell how many steps {} is; give {}",
          to_string(options.length),
          options.length.unit == Unit::tokens ? "tokens_per_sample" : "dataset_size");
  const auto steps = *extent.updates;
  require(steps >= 1, "describe_run: the length is {}; give 1 or more", to_string(options.length));
  const auto end = plan.after_steps(steps);
  detail::RateForecast rates(options, extent);
  const auto peak_step = std::min(rates.warmup_steps(), steps - 1);

  auto text = fmt::format("Run: {} steps, {} samples", steps, end.samples);
  if (options.tokens_per_sample) text += fmt::format(", {} tokens", end.samples * *options.tokens_per_sample);
  text += fmt::format(", on {} rank{}\n", options.world_size, options.world_size == 1 ? "" : "s");
  text += detail::describe_epochs(plan, end);
  text += fmt::format("Rate: starts at {:.6g}, peaks at {:.6g} after {} updates, ends at {:.6g}\n",
                      rates.at(0), rates.at(peak_step), peak_step, rates.at(steps - 1));
  if (rates.warmup_steps() >= steps) text += "  The run ends before the warmup does.\n";
  text += "\nStages\n" + detail::describe_stages(options, plan, steps);
  text += "\nLearning rate\n" + detail::plot(steps, [&](std::int64_t step) { return rates.at(step); });
  text += "\nGlobal batch\n" + detail::plot(steps, [&](std::int64_t step) {
            return static_cast<double>(options.plan.batch.size_at(plan.after_steps(step).samples));
          });
  return text;
}

}  // namespace lockstep
