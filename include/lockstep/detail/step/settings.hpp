#pragma once

// A run's options as text. The names and the wording are stored in checkpoints and never change.

#include <lockstep/comm/group.hpp>
#include <lockstep/detail/base/lists.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/device/accelerator.hpp>
#include <lockstep/detail/transport/agreement.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/train/precision.hpp>
#include <lockstep/train/update.hpp>

#include <ATen/Parallel.h>
#include <c10/core/Device.h>
#include <fmt/format.h>
#include <torch/version.h>

#include <algorithm>
#include <string>

namespace lockstep::detail {

inline std::string text_of(const std::vector<StepRange>& ranges) {
  std::string text;
  for (const auto& [first, last] : ranges)
    text += fmt::format("{}{}-{}", text.empty() ? "" : " ", first, last);
  return text.empty() ? "none" : text;
}

/// What decides which samples a step has and what is computed from them.
inline NamedTexts deciding_settings(const RunOptions& options) {
  constexpr const char* epoch_ends[] = {"short_step", "drop", "carry"};
  NamedTexts settings{{"seed", fmt::to_string(options.seed)},
                      {"batch", options.batch.describe()},
                      {"micro_batch", fmt::to_string(options.micro_batch)},
                      {"tokens_per_sample", text_of(options.tokens_per_sample)},
                      {"epoch_end", epoch_ends[static_cast<int>(options.epoch_end)]},
                      {"max_steps_per_epoch", text_of(options.max_steps_per_epoch)},
                      {"precision", std::string(to_string(options.precision))}};
  if (options.max_ranks) settings.emplace_back("max_ranks", fmt::to_string(*options.max_ranks));
  return settings;
}

/// What may change the rounding, and nothing else.
inline NamedTexts rounding_settings(const RunOptions& options, c10::Device device) {
  return {{"full_determinism", fmt::to_string(options.full_determinism)},
          {"threads", fmt::to_string(at::get_num_threads())},
          {"device", device_model(device)},
          {"LibTorch", TORCH_VERSION}};
}

/// What a model is trained with, besides its optimizers and schedule.
inline NamedTexts update_settings(const std::string& name, const UpdateOptions& update,
                                  const RunOptions& options) {
  NamedTexts settings{{name + "/max_grad_norm", text_of(update.max_grad_norm)},
                      {name + "/max_non_finite", fmt::to_string(update.max_non_finite)}};
  if (update.master_weights) settings.emplace_back(name + "/master_weights", "true");
  if (options.precision != Precision::fp16) return settings;
  const auto& scaler = update.loss_scaler;
  settings.emplace_back(
      name + "/loss_scaler",
      fmt::format("growing by {} every {} steps, and backing off by {} down to {}", scaler.growth_factor,
                  scaler.growth_interval, scaler.backoff_factor, scaler.min_scale));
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
       {"checkpoints.every", text_of(options.checkpoints.every)},
       {"stop.after_steps", text_of(options.stop.after_steps)},
       {"reduction.bucket_bytes", fmt::to_string(options.reduction.bucket_bytes)},
       {"shard_optimizer", fmt::to_string(options.shard_optimizer)},
       {"pass_over", text_of(options.pass_over)},
       {"fingerprints", options.fingerprints.empty() ? "unset" : "set"},
       {"max_idle_steps", fmt::to_string(options.max_idle_steps)},
       {"check_replicas_every", fmt::to_string(options.check_replicas_every)}});
  return settings;
}

/// Collective. Kernels round differently on another model of device, and dropout draws other masks.
inline void warn_of_unlike_devices(const Group& group) {
  const auto models = group.all_gather(device_model(group.device()));
  if (!group.is_main() || std::ranges::count(models, models[0]) == group.size()) return;
  warn(
      "full_determinism: the ranks compute on unlike devices, so the bits depend on the layout; use one "
      "model{}",
      list_by_rank(models));
}

inline void check_max_ranks(const char* who, const Group& group, std::optional<int> max_ranks,
                            bool full_determinism) {
  if (!max_ranks) return;
  require(*max_ranks >= 1, "{}: max_ranks is {}; give 1 or more", who, *max_ranks);
  if (!group.is_main()) return;
  if (!full_determinism)
    warn("{}: max_ranks is {}, which saves memory only under full_determinism; leave it out", who,
         *max_ranks);
  if (group.size() > *max_ranks)
    warn(
        "{}: max_ranks is {}, so {} of the {} ranks get no samples; use fewer, or raise it, which changes "
        "the bits",
        who, *max_ranks, group.size() - *max_ranks, group.size());
}

/// Collective.
inline const RunOptions& agreed_options(const Group& group, const RunOptions& options) {
  require(group.layout().ranks_per_replica == 1,
          "Run: a replica has {} ranks, but Run is data parallel only; use the samplers and shards alone",
          group.layout().ranks_per_replica);
  require_agreement(group, shared_settings(options));
  check_max_ranks("Run", group, options.max_ranks, options.full_determinism);
  if (options.full_determinism) warn_of_unlike_devices(group);
  return options;
}

}  // namespace lockstep::detail
