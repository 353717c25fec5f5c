// A run's options as text. The names and the wording are stored in checkpoints and never change.
#pragma once

#include <lockstep/checkpoint/options.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/data/detail/step_reader.hpp>
#include <lockstep/model/detail/device.hpp>
#include <lockstep/plan/detail/shares.hpp>
#include <lockstep/plan/progress.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/run/detail/run_state.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/detail/update_settings.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/Parallel.h>
#include <c10/core/Device.h>
#include <fmt/format.h>
#include <torch/version.h>

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace lockstep::detail {

inline constexpr std::array epoch_end_names{"short_step", "drop", "carry"};

inline std::string text_of(const std::vector<StepRange>& ranges) {
  std::string text;
  for (const auto& [first, last] : ranges)
    text += fmt::format("{}{}-{}", text.empty() ? "" : " ", first, last);
  return text.empty() ? "none" : text;
}

/// What decides which samples a step has and what is computed from them.
inline NamedTexts deciding_settings(const RunOptions& options) {
  NamedTexts settings{{"seed", fmt::to_string(options.seed)},
                      {"batch", options.batch.value_or(options.micro_batch).describe()},
                      {"micro_batch", fmt::to_string(options.micro_batch)},
                      {"tokens_per_sample", text_of(options.tokens_per_sample)},
                      {"epoch_end", epoch_end_names[static_cast<std::size_t>(options.epoch_end)]},
                      {"max_steps_per_epoch", text_of(options.max_steps_per_epoch)},
                      {"precision", std::string(to_string(options.precision))}};
  if (options.max_ranks) settings.emplace_back("max_ranks", fmt::to_string(*options.max_ranks));
  return settings;
}

/// What a machine brings, which may change the rounding and nothing else.
inline NamedTexts rounding_settings(c10::Device device) {
  return {{"threads", fmt::to_string(at::get_num_threads())},
          {"device", device_model(device)},
          {"LibTorch", TORCH_VERSION}};
}

/// What a model is trained with, besides its optimizers and schedule.
inline NamedTexts model_settings(const std::string& name, const UpdateOptions& update,
                                 const RunOptions& options) {
  NamedTexts settings{{name + "/max_grad_norm", text_of(update.max_grad_norm)},
                      {name + "/max_non_finite", fmt::to_string(update.max_non_finite)},
                      {name + "/master_weights", fmt::to_string(update.master_weights)}};
  if (options.precision == Precision::fp16)
    settings.emplace_back(name + "/loss_scaler", describe_scaling(update.loss_scaler));
  return settings;
}

/// Everything that must be equal for the ranks to issue the same collectives.
inline NamedTexts shared_settings(const RunOptions& options) {
  auto settings = deciding_settings(options);
  settings.insert(
      settings.end(),
      {{"length", text_of(options.length)},
       {"full_determinism", fmt::to_string(options.full_determinism)},
       {"threads", options.full_determinism ? fmt::to_string(options.threads.value_or(1)) : "any"},
       {"checkpoints.directory", options.checkpoints.directory.empty() ? "unset" : "set"},
       {"checkpoints.every", text_of<Amount>(options.checkpoints.every)},
       {"stop.after_steps", text_of(options.stop.after_steps)},
       {"reduction.bucket_bytes", fmt::to_string(options.reduction.bucket_bytes)},
       {"reduction.overlap", fmt::to_string(options.reduction.overlap)},
       {"shard_optimizer", fmt::to_string(options.shard_optimizer)},
       {"pass_over", text_of(options.pass_over)},
       {"fingerprints", options.fingerprints.empty() ? "unset" : "set"},
       {"max_idle_steps", fmt::to_string(options.max_idle_steps)},
       {"check_replicas_every", fmt::to_string(options.check_replicas_every)}});
  return settings;
}

/// Collective.
inline const RunOptions& agreed_options(const Group& group, const RunOptions& options) {
  require_agreement(group, shared_settings(options));
  return options;
}

inline UpdateSettings update_settings_of(const RunOptions& options) {
  return {.who = "Run",
          .seed = options.seed,
          .precision = options.precision,
          .loss_scaling = options.precision == Precision::fp16,
          .expected_weight = static_cast<double>(options.micro_batch * options.tokens_per_sample.value_or(1)),
          .reduction = options.reduction,
          .full_determinism = options.full_determinism,
          .max_ranks = options.max_ranks,
          .shard_optimizer = options.shard_optimizer,
          .check_replicas_every = options.check_replicas_every,
          .fingerprints = !options.fingerprints.empty(),
          .max_idle_steps = options.max_idle_steps};
}

inline BatchOptions batch_options_of(const RunOptions& options) {
  return {.seed = options.seed,
          .batch = options.batch,
          .micro_batch = options.micro_batch,
          .epoch_end = options.epoch_end,
          .max_steps_per_epoch = options.max_steps_per_epoch,
          .loader = options.loader,
          .max_ranks = options.max_ranks};
}

inline void require_count(std::string_view name, const std::optional<std::int64_t>& value) {
  require(value.value_or(1) > 0, "Run: {} is {}; give 1 or more", name, value.value_or(1));
}

inline void require_amount(std::string_view name, const std::optional<Amount>& amount) {
  if (!amount || (amount->unit != Unit::fraction && amount->count > 0)) return;
  fail("Run: {} is {}; give 1 or more steps, updates, samples, tokens or epochs", name, to_string(*amount));
}

inline const RunOptions& validated(const RunOptions& options) {
  require_count("micro_batch", options.micro_batch);
  require_amount("length", options.length);
  require_count("tokens_per_sample", options.tokens_per_sample);
  require_count("max_steps_per_epoch", options.max_steps_per_epoch);
  require_count("threads", options.threads);
  require_amount("checkpoints.every", options.checkpoints.every);
  require_count("stop.after_steps", options.stop.after_steps);
  require(options.max_idle_steps >= 0, "Run: max_idle_steps is {}; give a number of steps, or 0 for any",
          options.max_idle_steps);
  const auto require_steps = [](const char* name, const StepRange& range) {
    require(range.first >= 1 && range.first <= range.last,
            "Run: {} has the steps {} to {}; count from 1, and give the first one first", name, range.first,
            range.last);
  };
  for (const auto& range : options.pass_over) require_steps("pass_over", range);
  if (options.profile.steps) {
    require_steps("profile.steps", *options.profile.steps);
    require(!options.profile.file.empty(),
            "Run: profile.steps is set, but there is nowhere to write; set profile.file");
  }
  if (const auto& path = options.fingerprints; !path.empty() && !options.report.log.empty()) {
    require(std::filesystem::absolute(path).lexically_normal() !=
                std::filesystem::absolute(options.report.log).lexically_normal(),
            "Run: fingerprints and report.log are both {}; give two files", path.string());
  }
  if (const auto& limit = options.stop.time_limit) {
    require(limit->count() > 0, "Run: stop.time_limit is {} s; give a positive time", limit->count());
  }
  if (const auto& every = options.checkpoints.every;
      (every || every.time) && options.checkpoints.directory.empty() && !options.checkpoints.optional) {
    fail(
        "Run: checkpoints.every is {}, but there is nowhere to save; set checkpoints.directory, or "
        "checkpoints.optional",
        every ? to_string(*every) : fmt::format("{} s", every.time->count()));
  }
  const auto micro_batches = divide_up(options.batch.largest_size(), options.micro_batch);
  require(micro_batches <= SumTree::most_leaves,
          "Run: a step would have {} micro-batches; raise micro_batch to get {} at most", micro_batches,
          SumTree::most_leaves);
  return options;
}

/// The settings that decide where a run's steps and epochs begin.
struct StepSettings {
  std::string batch{};  ///< The schedule's description, which is equal for equal schedules.
  EpochEnd epoch_end = EpochEnd::short_step;
  std::optional<std::int64_t> max_steps_per_epoch{};
  std::optional<std::int64_t> tokens_per_sample{};
  SourceShape source{};

  bool operator==(const StepSettings&) const = default;
};

inline StepSettings step_settings_of(const RunOptions& options, const SourceShape& source) {
  return {options.batch.value_or(options.micro_batch).describe(), options.epoch_end,
          options.max_steps_per_epoch, options.tokens_per_sample, source};
}

/// What a run needs to know of a checkpoint's settings. Nothing else reads their text, but to compare or show
/// it.
struct SavedSettings {
  StepSettings steps{};
  bool has_length = false;  ///< False if the release that saved them did not record the next two.
  std::vector<StepRange> pass_over{};
  std::optional<Amount> length{};  ///< Empty for an endless run.
};

inline SavedSettings parse_saved_settings(const RunSettings& stored) {
  const auto text = [&](const char* name) { return find_text(stored.must_match, name).value_or(""); };
  const auto epoch_end = std::ranges::find(epoch_end_names, text("epoch_end")) - epoch_end_names.begin();
  SavedSettings saved{{text("batch"), static_cast<EpochEnd>(epoch_end),
                       parse_integer<std::int64_t>(text("max_steps_per_epoch")),
                       parse_integer<std::int64_t>(text("tokens_per_sample")),
                       parse_source_shape(stored.must_match)}};
  std::istringstream ranges(find_text(stored.may_change, "pass_over").value_or(""));
  char dash = 0;
  for (StepRange range; ranges >> range.first >> dash >> range.last;) saved.pass_over.push_back(range);
  const auto length = find_text(stored.may_change, "length");
  saved.has_length = length.has_value();
  if (const auto open = length ? length->find('(') : std::string::npos; open != std::string::npos) {
    const auto count =
        parse_integer<std::int64_t>(length->substr(open + 1, length->size() - open - 2)).value_or(0);
    for (const auto& amount : {steps(count), updates(count), samples(count), tokens(count), epochs(count)}) {
      if (to_string(amount) == *length) saved.length = amount;
    }
  }
  return saved;
}

/// Gives the options that the program has left out the defaults that a stored run was started with. False if
/// it has none of the earlier ones.
inline bool take_stored_defaults(const RunSettings& stored, ReadOptions& options) {
  const bool had_batch_of_1 = find_text(stored.must_match, "batch") == "1";
  if (had_batch_of_1) options.batch = options.batch.value_or(1);
  options.coarse_blocks = names_coarse_blocks(find_text(stored.must_match, "shards").value_or(""));
  return had_batch_of_1 || options.coarse_blocks;
}

/// Fits a resumed run's position to its steps, after a change of the settings that decide them.
inline void replan(RunState& state, const SourceShape& saved, const StepReader& reader) {
  auto progress = state.progress;
  // Only in one order over a dataset does the position count the earlier epochs too.
  if (saved.kind == SourceShape::Kind::dataset && !saved.per_rank && saved.size > 0)
    progress.position %= *saved.size;
  state.progress = state.replanned_at = reader.carry_over(progress);
  state.tokens_at_replanning = state.tokens;
}

/// The run's extent: what is done plus what is left.
inline RunExtent extent_of(const RunOptions& options, const RunState& state, const StepReader& reader) {
  if (!options.length) return {};
  const auto length = *options.length;
  const auto& per_sample = options.tokens_per_sample;
  const auto& start = state.replanned_at;
  if (start.steps == 0) return reader.extent(length, per_sample, {});

  auto planned = length;
  if (length.unit == Unit::tokens && per_sample) {
    planned =
        samples(start.samples +
                divide_up(std::max<std::int64_t>(length.count - state.tokens_at_replanning, 0), *per_sample));
  }
  auto extent = reader.extent(planned, per_sample, start);
  if (length.unit == Unit::tokens) {
    extent.unit = Unit::tokens;
    extent.tokens = length.count;
  } else if (per_sample && extent.samples) {
    extent.tokens = add_product(state.tokens_at_replanning, *extent.samples - start.samples, *per_sample);
  }
  extent.by_samples = length.unit != Unit::steps && length.unit != Unit::updates;
  return extent;
}

/// The same for a schedule that moves once an epoch.
inline RunExtent in_epochs(const RunExtent& extent, const std::optional<Amount>& length) {
  if (length && length->unit == Unit::epochs) return {.updates = length->count};
  if (!extent.plan || !extent.updates) return {};
  const auto end = extent.plan->after_steps(*extent.updates);
  return {.updates = end.epoch + (end.steps_in_epoch > 0 ? 1 : 0)};
}

}  // namespace lockstep::detail
