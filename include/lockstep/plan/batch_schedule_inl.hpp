#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/seed.hpp>
#include <lockstep/plan/batch_schedule.hpp>

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep {

LOCKSTEP_INLINE BatchSchedule BatchSchedule::thresholds(std::vector<BatchStage> stages,
                                                        std::optional<std::int64_t> tokens_per_sample) {
  return {std::move(stages), tokens_per_sample.value_or(1)};
}

LOCKSTEP_INLINE BatchSchedule BatchSchedule::parse(std::string_view text,
                                                   std::optional<std::int64_t> tokens_per_sample) {
  constexpr std::string_view separators = " ,\t\r\n";
  std::vector<BatchStage> stages;
  for (auto begin = text.find_first_not_of(separators); begin != std::string_view::npos;) {
    const auto end = text.find_first_of(separators, begin);
    const auto entry = text.substr(begin, end - begin);
    begin = text.find_first_not_of(separators, end);
    const auto colon = entry.find(':');
    const bool lone_size = colon == std::string_view::npos && stages.empty() && begin == colon;
    const auto from = detail::parse_count(lone_size ? "0" : entry.substr(0, colon));
    const auto size = detail::parse_count(lone_size ? entry : entry.substr(colon + 1));
    detail::require((lone_size || colon != std::string_view::npos) && from && size && size->whole,
                    R"(BatchSchedule: cannot read "{}" in "{}"; write "64" or "0:32 1.5M:64")", entry, text);
    stages.push_back({from->value, size->value});
  }
  return thresholds(std::move(stages), tokens_per_sample);
}

LOCKSTEP_INLINE BatchSchedule BatchSchedule::ramp(const RampOptions& options) {
  const auto increments = count_increments(options);
  const auto [quota, excess] = std::pair(options.samples / increments, options.samples % increments);
  std::vector<BatchStage> stages{{0, options.start}};
  for (std::int64_t stage = 1; stage <= increments; ++stage) {
    const auto last = stages.back();
    auto from = quota * stage + detail::divide_up(excess * stage, increments);
    if (options.rule == RampRule::maxtext) {
      const auto steps = detail::divide_up(detail::divide_up(options.samples, increments), last.size);
      from = detail::add_product(last.from, steps, last.size);
    }
    if (from == last.from) stages.pop_back();
    stages.push_back({from, options.start + stage * options.increment});
  }
  return thresholds(std::move(stages));
}

LOCKSTEP_INLINE BatchSchedule BatchSchedule::per_device_ramp(const PerDeviceRampOptions& options) {
  return ramp({.start = global_size(options.start, options.devices),
               .increment = global_size(options.increment, options.devices),
               .final_size = global_size(options.final_size, options.devices),
               .samples = options.samples,
               .rule = options.rule});
}

LOCKSTEP_INLINE BatchSchedule BatchSchedule::parse_ramp(std::string_view rampup, std::int64_t final_size,
                                                        RampRule rule) {
  const auto first = rampup.find(':');
  const auto last = rampup.rfind(':');
  const auto number = [&](std::string_view part) {
    const auto count = detail::parse_count(part);
    detail::require(first != last && count && count->whole,
                    R"(BatchSchedule: cannot read the ramp "{}"; write START:INCREMENT:SAMPLES)", rampup);
    return count->value;
  };
  return ramp({.start = number(rampup.substr(0, first)),
               .increment = number(rampup.substr(first + 1, last - first - 1)),
               .final_size = final_size,
               .samples = number(rampup.substr(last + 1)),
               .rule = rule});
}

LOCKSTEP_INLINE BatchSchedule BatchSchedule::rounded_down(std::int64_t multiple) const {
  auto stages = stages_;
  for (auto& stage : stages) {
    detail::require(multiple >= 1 && multiple <= stage.size,
                    "BatchSchedule: cannot round {0} down to a multiple of {1}; give 1 to {0}", stage.size,
                    multiple);
    stage.size -= stage.size % multiple;
  }
  return thresholds(std::move(stages));
}

LOCKSTEP_INLINE std::size_t BatchSchedule::stage_at(std::int64_t samples) const {
  detail::require(samples >= 0, "BatchSchedule: samples is {}; give 0 or more", samples);
  const auto later = std::partition_point(stages_.begin(), stages_.end(),
                                          [&](const BatchStage& stage) { return stage.from <= samples; });
  return static_cast<std::size_t>(later - stages_.begin() - 1);
}

LOCKSTEP_INLINE std::int64_t BatchSchedule::largest_size() const {
  std::int64_t largest = 0;
  for (const auto& stage : stages_) largest = std::max(largest, stage.size);
  return largest;
}

LOCKSTEP_INLINE std::string BatchSchedule::describe() const {
  if (stages_.size() == 1) return fmt::format("{}", stages_[0].size);
  std::string text;
  std::uint64_t digest = 0;
  for (const auto& [from, size] : stages_) {
    digest = derive_seed(digest, Purpose::shuffle, from, size);
    if (stages_.size() <= 8) text += fmt::format("{}{}:{}", from == 0 ? "" : " ", from, size);
  }
  if (!text.empty()) return text;
  return fmt::format("0:{} ... {}:{} ({} stages, digest {:016x})", stages_[0].size, stages_.back().from,
                     stages_.back().size, stages_.size(), digest);
}

LOCKSTEP_INLINE BatchSchedule::BatchSchedule(std::vector<BatchStage> stages, std::int64_t tokens_per_sample) {
  using detail::require;
  require(tokens_per_sample >= 1, "BatchSchedule: tokens_per_sample is {}; give 1 or more",
          tokens_per_sample);
  require(!stages.empty(), "BatchSchedule: there are no stages; give at least one");
  std::sort(stages.begin(), stages.end(), [](const auto& a, const auto& b) { return a.from < b.from; });
  require(stages[0].from >= 0 && stages[0].from < tokens_per_sample,
          "BatchSchedule: the first threshold is {}; start at 0", stages[0].from);
  std::int64_t previous = -1;
  for (const auto& [threshold, size] : stages) {
    const auto from = threshold / tokens_per_sample;
    require(size >= 1, "BatchSchedule: a batch size is {}; give 1 or more", size);
    require(from != previous, "BatchSchedule: two stages begin at sample {}; remove the threshold {}", from,
            threshold);
    if (stages_.empty() || stages_.back().size != size) stages_.push_back({from, size});
    previous = from;
  }
}

LOCKSTEP_INLINE std::int64_t BatchSchedule::count_increments(const RampOptions& ramp) {
  using detail::require;
  require(ramp.start >= 1, "BatchSchedule: the ramp's start is {}; give 1 or more", ramp.start);
  require(ramp.increment >= 1, "BatchSchedule: the ramp's increment is {}; give 1 or more", ramp.increment);
  require(ramp.samples >= 1, "BatchSchedule: the ramp lasts {} samples; give 1 or more", ramp.samples);
  require(ramp.final_size > ramp.start, "BatchSchedule: the ramp goes from {} to {}; end above the start",
          ramp.start, ramp.final_size);
  const auto increments = (ramp.final_size - ramp.start) / ramp.increment;
  const auto below = ramp.start + increments * ramp.increment;
  require(below == ramp.final_size,
          "BatchSchedule: {} to {} is not a whole number of increments of {}; end at {} or {}", ramp.start,
          ramp.final_size, ramp.increment, below,
          static_cast<std::uint64_t>(below) + static_cast<std::uint64_t>(ramp.increment));
  require(increments <= 1'000'000, "BatchSchedule: the ramp has {} increments; keep to a million",
          increments);
  return increments;
}

LOCKSTEP_INLINE std::int64_t BatchSchedule::global_size(double per_device, std::int64_t devices) {
  detail::require(devices >= 1, "BatchSchedule: devices is {}; give 1 or more", devices);
  const auto size = per_device * static_cast<double>(devices);
  detail::require(size > 0 && size < 0x1p53 && std::abs(size - std::round(size)) <= 1e-12 * size,
                  "BatchSchedule: {} on each of {} devices is {} samples; make that a whole number above 0",
                  per_device, devices, size);
  return std::llround(size);
}

}  // namespace lockstep
