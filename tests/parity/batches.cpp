#include <lockstep/plan/rampup.hpp>

#include <algorithm>
#include <cctype>
#include <cmath>
#include <sstream>

#include "parity/vectors.hpp"

namespace parity::batches {
using namespace lockstep;

Counts expand(const Json& runs) {
  Counts values;
  for (const auto& run : runs)
    values.insert(values.end(), run.at(1).get<std::size_t>(), run.at(0).get<std::int64_t>());
  return values;
}

Counts first_sizes(const BatchSchedule& schedule, std::size_t steps) {
  Counts sizes;
  for (RampupBatchManager manager(schedule); sizes.size() < steps; manager.update()) {
    sizes.push_back(manager.batch_size());
  }
  return sizes;
}

bool is_valid(const RampOptions& ramp) {
  return ramp.start >= 1 && ramp.increment >= 1 && ramp.samples >= 1 && ramp.final_size > ramp.start &&
         (ramp.final_size - ramp.start) % ramp.increment == 0;
}

bool is_whole(double value) { return std::abs(value - std::round(value)) <= 1e-13 * std::abs(value); }

/// A product of doubles that should be whole, but that Python's int() takes one lower.
bool truncates_wrongly(double value) { return is_whole(value) && std::trunc(value) != std::round(value); }

/// MaxText's rule, step by step and in integers, up to the first step at the final size.
Counts maxtext_sizes(const RampOptions& ramp) {
  const auto increments = (ramp.final_size - ramp.start) / ramp.increment;
  Counts sizes{ramp.start};
  for (std::int64_t in_stage = 0; sizes.back() < ramp.final_size;) {
    in_stage += sizes.back();
    if (in_stage * increments >= ramp.samples) in_stage = 0;
    sizes.push_back(sizes.back() + (in_stage == 0 ? ramp.increment : 0));
  }
  return sizes;
}

void check_recovery(const BatchSchedule& schedule, const Json& rows) {
  for (const auto& row : rows.get<std::vector<Counts>>()) {
    const RampupBatchManager manager(schedule, std::max<std::int64_t>(row.at(0), 0));
    CHECK(manager.batch_size() == row.at(1));
    CHECK(manager.samples() == row.at(3));
    const auto stage = schedule.stages()[schedule.stage_at(manager.samples())];
    if (manager.ramping()) CHECK(manager.samples() - stage.from == row.at(2));
  }
}

TEST_CASE("a ramp follows MaxText's RampupBatchManager", "[parity]") {
  for_each_case("rampup_maxtext", [](const Json& inputs, const Json& expected) {
    const PerDeviceRampOptions given{.start = number(inputs, "per_device_batch_size_start"),
                                     .increment = number(inputs, "per_device_batch_size_increment"),
                                     .final_size = number(inputs, "per_device_batch_size"),
                                     .samples = count(inputs, "global_rampup_samples"),
                                     .devices = count(inputs, "num_devices")};
    const auto devices = static_cast<double>(given.devices);
    const std::vector global{given.start * devices, given.increment * devices, given.final_size * devices};
    const RampOptions ramp{std::llround(global[0]), std::llround(global[1]), std::llround(global[2]),
                           given.samples};
    const bool whole = std::all_of(global.begin(), global.end(), is_whole);
    if (!whole || !is_valid(ramp)) {  // MaxText truncates sizes, and gives a ramp of no samples a step.
      CHECK_THROWS_AS(BatchSchedule::per_device_ramp(given), OptionError);
      CHECK((expected.is_null() || !whole || inputs.contains("quirk") || ramp.samples < 1));
      return;
    }
    const auto schedule = BatchSchedule::per_device_ramp(given);
    const auto by_rule = maxtext_sizes(ramp);
    CHECK(first_sizes(schedule, by_rule.size()) == by_rule);
    if (expected.is_null()) {  // MaxText asks in floating point whether the increment fits.
      CHECK(std::fmod(given.final_size - given.start, given.increment) != 0);
    } else if (std::none_of(global.begin(), global.end(), truncates_wrongly)) {
      const auto sizes = expand(expected.at("batch_rle"));
      CHECK(first_sizes(schedule, sizes.size()) == sizes);
      const auto ramp_steps = RampupBatchManager(schedule).ramp_steps();
      CHECK(ramp_steps == count(expected, "observed_rampup_steps"));
      if (!inputs.contains("quirk")) CHECK(ramp_steps == count(expected, "total_rampup_steps"));
      check_recovery(schedule, expected.at("recovered"));
    }
  });
}

Layout first_rank(const Json& inputs) { return {0, inputs.at("dp_size").get<int>()}; }
std::int64_t smallest_step(const Json& inputs) {
  return count(inputs, "micro_batch") * count(inputs, "dp_size");
}

/// True if the micro-batch or the number of ranks is impossible, which both sides must refuse.
bool refuses_layout(const Json& inputs, const Json& expected) {
  if (count(inputs, "micro_batch") >= 1 && count(inputs, "dp_size") >= 1) return false;
  CHECK(expected.is_null());
  CHECK_THROWS_AS(RampupBatchManager(8).accumulation(count(inputs, "micro_batch"), first_rank(inputs)),
                  OptionError);
  return true;
}

/// Megatron needs every size to divide among micro-batches and ranks. We do not.
bool has_indivisible_size(const BatchSchedule& schedule, const Json& inputs) {
  return std::any_of(schedule.stages().begin(), schedule.stages().end(),
                     [&](const BatchStage& stage) { return stage.size % smallest_step(inputs) != 0; });
}

/// Compares sizes and accumulation with the peer's for as long as `peer_is_right(samples, step)`.
void check_steps(const BatchSchedule& schedule, const Json& inputs, const Json& expected,
                 auto&& peer_is_right) {
  const auto sizes = expand(expected.at("batch_rle"));
  const auto micro_batches = expand(expected.at("num_microbatches_rle"));
  RampupBatchManager manager(schedule);
  std::size_t step = 0;
  for (; step < sizes.size(); ++step, manager.update()) {
    if (!peer_is_right(manager.samples(), step)) return;
    if (manager.batch_size() != sizes[step]) break;
    if (manager.accumulation(count(inputs, "micro_batch"), first_rank(inputs)) != micro_batches.at(step))
      break;
  }
  CHECK(step == sizes.size());
}

TEST_CASE("a ramp follows Megatron's rampup calculator", "[parity]") {
  for_each_case("rampup_megatron", [](const Json& inputs, const Json& expected) {
    if (refuses_layout(inputs, expected)) return;
    const RampOptions ramp{count(inputs, "start"), count(inputs, "increment"), count(inputs, "global_batch"),
                           count(inputs, "ramp_samples"), RampRule::megatron};
    const auto multiple = flag(inputs, "decrease_if_needed") ? smallest_step(inputs) : 1;
    if (!is_valid(ramp) || ramp.start < multiple) {  // Megatron rounds the latter down to an endless 0.
      CHECK_THROWS_AS(BatchSchedule::ramp(ramp).rounded_down(multiple), OptionError);
      CHECK((expected.is_null() || inputs.contains("quirk")));
      return;
    }
    const auto scheduled = BatchSchedule::ramp(ramp);
    const auto increments = (ramp.final_size - ramp.start) / ramp.increment;
    if (expected.is_null()) {
      CHECK(has_indivisible_size(scheduled.rounded_down(multiple), inputs));
      return;
    }
    const auto peers = expand(expected.at("scheduled_batch_rle"));
    check_steps(scheduled.rounded_down(multiple), inputs, expected,
                [&](std::int64_t samples, std::size_t step) {
                  const auto size = scheduled.size_at(samples);
                  if (size == peers.at(step)) return true;
                  // Megatron divides in doubles, and can miss a threshold that it stands on.
                  const auto quota = static_cast<double>(ramp.samples) / static_cast<double>(increments);
                  const auto in_doubles = static_cast<std::int64_t>(static_cast<double>(samples) / quota);
                  CHECK(peers.at(step) == ramp.start + ramp.increment * in_doubles);
                  CHECK(size == ramp.start + ramp.increment * (samples * increments / ramp.samples));
                  return false;
                });
  });
}

/// The numbers of a schedule as Megatron has them before it truncates.
std::vector<double> numbers_in(std::string text) {
  std::replace_if(text.begin(), text.end(), [](char letter) { return letter == ':' || letter == ','; }, ' ');
  std::istringstream words(text);
  std::vector<double> numbers;
  for (std::string word; words >> word;) {
    const auto suffix = std::string_view("KMBT").find(static_cast<char>(std::toupper(word.back())));
    const auto thousands = suffix == std::string_view::npos ? 0 : suffix + 1;
    numbers.push_back(std::strtod(word.c_str(), nullptr) * std::pow(1000.0, static_cast<double>(thousands)));
  }
  return numbers;
}

TEST_CASE("thresholds follow Megatron's step batch calculator", "[parity]") {
  for_each_case("step_batch_megatron", [](const Json& inputs, const Json& expected) {
    if (refuses_layout(inputs, expected)) return;
    const auto text = inputs.at("schedule").get<std::string>();
    std::optional<std::int64_t> length;
    if (!inputs.at("seq_length").is_null()) length = count(inputs, "seq_length");
    const auto numbers = numbers_in(text);
    std::vector<BatchStage> in_decimal;
    bool fractional_size = false;
    for (std::size_t i = 0; i + 1 < numbers.size(); i += 2) {
      const auto from = is_whole(numbers[i]) ? std::round(numbers[i]) : numbers[i];
      in_decimal.push_back({static_cast<std::int64_t>(from), std::llround(numbers[i + 1])});
      fractional_size = fractional_size || !is_whole(numbers[i + 1]);
    }

    std::optional<BatchSchedule> schedule;
    try {
      schedule = BatchSchedule::parse(text, length);
    } catch (const OptionError&) {
      CHECK((expected.is_null() || fractional_size));
      return;
    }
    if (std::any_of(numbers.begin(), numbers.end(), truncates_wrongly)) {  // Megatron reads 1.001K as 1000.
      CHECK(schedule->stages() == BatchSchedule::thresholds(in_decimal, length).stages());
    } else if (expected.is_null()) {  // We also read a lone size.
      CHECK((has_indivisible_size(*schedule, inputs) || numbers.size() == 1));
    } else {
      std::vector<BatchStage> parsed;
      for (const auto& pair : expected.at("parsed").get<std::vector<Counts>>())
        parsed.push_back({pair[0], pair[1]});
      CHECK(schedule->describe() == BatchSchedule::thresholds(parsed).describe());
      check_steps(*schedule, inputs, expected, [](std::int64_t, std::size_t) { return true; });
    }
  });
}

}  // namespace parity::batches
