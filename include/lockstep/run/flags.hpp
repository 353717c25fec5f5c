// Opt-in: needs CLI11.
#pragma once

#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/membership.hpp>
#include <lockstep/comm/launch.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/plan/batch_schedule.hpp>
#include <lockstep/run/number_flags.hpp>
#include <lockstep/run/options.hpp>

#include <fmt/format.h>
#include <fmt/ranges.h>
#include <CLI/CLI.hpp>

#include <algorithm>
#include <charconv>
#include <chrono>
#include <concepts>
#include <cstddef>
#include <cstdint>
#include <filesystem>
#include <functional>
#include <limits>
#include <string>
#include <string_view>
#include <system_error>
#include <utility>
#include <vector>

namespace lockstep {
namespace detail {

/// Adds a flag whose text goes to `set`, and puts the flag's name and value on the errors of that.
inline CLI::Option* add_flag(CLI::App& app, const std::string& name, const std::string& type,
                             const std::string& help, std::function<void(const std::string&)> set) {
  const auto checked = [name, set = std::move(set)](const std::string& text) {
    try {
      set(text);
    } catch (const Error& error) {
      throw CLI::ValidationError(fmt::format("{} \"{}\"", name, text), error.what());
    }
  };
  return app.add_option_function<std::string>(name, checked, help)->type_name(type);
}

template <std::integral T, class Target>
CLI::Option* add_integer(CLI::App& app, const std::string& name, const std::string& help, T least,
                         Target& target) {
  return add_flag(app, name, "N", help,
                  [least, &target](const auto& text) { target = integer_from(text, least); });
}

/// `names` are in the order of the enumerators.
template <class Enum>
void add_choice(CLI::App& app, const std::string& name, const std::string& help,
                const std::vector<std::string>& names, Enum& target) {
  add_flag(app, name, fmt::format("{}", fmt::join(names, "|")), help,
           [names, &target](const std::string& text) {
             const auto found = std::ranges::find(names, text);
             require(found != names.end(), "choose from {}", names);
             target = static_cast<Enum>(found - names.begin());
           })
      ->default_str(names[static_cast<std::size_t>(target)]);
}

inline CLI::Option* add_path(CLI::App& app, const std::string& name, const std::string& help,
                             std::filesystem::path& target) {
  return add_flag(app, name, "PATH", help, [&target](const std::string& text) {
    require(!text.empty(), "give a path");
    target = text;
  });
}

inline SaveInterval interval_from(std::string_view text) {
  require(!text.ends_with('m'), "write min for minutes, or M for millions of steps");
  for (const auto& [suffix, seconds] : {std::pair{std::string_view("s"), 1}, {"min", 60}, {"h", 3600}}) {
    if (!text.ends_with(suffix)) continue;
    double count = 0;
    const auto* last = text.data() + text.size() - suffix.size();
    const auto [end, error] = std::from_chars(text.data(), last, count);
    require(error == std::errc() && end == last && count > 0,
            "give a time above 0, such as 30s, 5min or 1.5h");
    return std::chrono::duration<double>(count * seconds);
  }
  return steps(integer_from<std::int64_t>(text, 1));
}

inline void add_layout_flags(CLI::App& app, LaunchOptions& launch, RunOptions& run) {
  add_integer(app, "--nproc", "Local processes, unless a launcher has started several", 1, launch.nproc);
  add_integer(app, "--workers", "Loader threads on each rank", 0, run.loader.workers);
  add_integer(app, "--threads", "Compute threads on each rank", 1, run.threads);
  add_choice(app, "--device", "Where to compute", {"auto", "cpu", "cuda"}, launch.device);
  add_choice(app, "--backend", "How ranks talk", {"auto", "gloo", "nccl"}, launch.backend);
  add_flag(app, "--timeout", "SECONDS", "How long a rank waits for the others",
           [&launch](const auto& text) { launch.timeout = std::chrono::seconds(integer_from(text, 1)); });
}

inline void add_training_flags(CLI::App& app, RunOptions& run) {
  constexpr std::int64_t one = 1;
  add_integer(app, "--seed", "64 bits", std::uint64_t{0}, run.seed)->default_str(fmt::to_string(run.seed));
  app.add_flag("--full-determinism", run.full_determinism, "The same bits on any number of ranks");
  add_choice(app, "--precision", "Of forward and backward", {"fp32", "bf16", "fp16"}, run.precision);
  add_flag(app, "--steps", "N", "Length of the run; the rate's schedule ends there",
           [&run, one](const auto& text) { run.length = steps(integer_from(text, one)); })
      ->default_str(run.length ? to_string(*run.length) : "");
  const auto* batch =
      add_flag(app, "--batch", "SIZE", "Global batch, as 64 or by samples consumed as \"0:16 4096:64\"",
               [&run](const auto& text) { run.batch = BatchSchedule::parse(text); })
          ->default_str(run.batch.describe());
  add_flag(app, "--rampup", "START:INCREMENT:SAMPLES", "Linear ramp of the global batch up to --batch",
           [&run, batch](const auto& text) {
             require(batch->empty() || run.batch.size_at(0) == run.batch.largest_size(),
                     "--batch is a schedule already; give --batch one size");
             run.batch = BatchSchedule::parse_ramp(text, run.batch.largest_size());
           });
  add_integer(app, "--micro-batch", "Samples in one forward and backward", one, run.micro_batch)
      ->default_str(fmt::to_string(run.micro_batch));
}

inline void add_storage_flags(CLI::App& app, RunOptions& run, std::filesystem::path& data,
                              std::filesystem::path& export_file) {
  constexpr std::int64_t one = 1;
  run.checkpoints.optional = true;
  add_path(app, "--data", "A file or a directory", data);
  auto* directory =
      add_path(app, "--checkpoint-dir", "Save there, and resume from there", run.checkpoints.directory);
  add_flag(app, "--checkpoint-every", "N|TIME",
           "Steps between checkpoints, or a time such as 30s, 5min or 2h",
           [&run](const auto& text) { run.checkpoints.every = interval_from(text); })
      ->default_str("10min")
      ->needs(directory);
  app.add_flag("--checkpoint-in-background", run.checkpoints.background, "Wait only for the copy")
      ->needs(directory);
  app.add_option("--allow-change", run.checkpoints.allow_changes,
                 "What may differ from the checkpoint's, such as lr, batch or data");
  add_integer(app, "--stop-after", "Checkpoint and exit once N steps of the run are done", one,
              run.stop.after_steps);
  add_flag(app, "--time-limit", "SECONDS", "Checkpoint and exit after this long",
           [&run](const auto& text) { run.stop.time_limit = std::chrono::seconds(integer_from(text, 1)); });
  add_path(app, "--log", "JSON Lines, one object a step", run.report.log);
  add_path(app, "--tensorboard", "A directory for event files", run.report.tensorboard);
  add_flag(app, "--export", "PATH", "The final weights, as safetensors",
           [&export_file](const std::string& text) {
             export_file = text;
             require(export_file.has_filename() && !std::filesystem::is_directory(export_file),
                     "give the name of a file");
             // Other ranks may be on hosts that lack the folder.
             if (is_known_as_rank_0(process_environment)) require_writable(export_file);
           });
}

/// These flags are in an option group, so that a program's own flag of the same name takes precedence.
inline void add_advanced_flags(CLI::App& app, LaunchOptions& launch, RunOptions& run) {
  auto& group = *app.add_option_group("Advanced");
  const auto is_free = [&](const char* name) { return app.get_option_no_throw(name) == nullptr; };
  if (is_free("--restarts"))
    add_integer(group, "--restarts", "Times to start local ranks again after a failure", 0, launch.restarts);
  if (is_free("--max-ranks"))
    add_integer(group, "--max-ranks", "The most that the run will use; saves memory under --full-determinism",
                1, run.max_ranks);
  if (is_free("--shard-optimizer"))
    group.add_flag("--shard-optimizer", run.shard_optimizer,
                   "Each rank keeps a share of the optimizer's state");
  if (is_free("--fingerprints"))
    add_path(group, "--fingerprints", "A file of digests of each step, for diff_runs", run.fingerprints);
  if (is_free("--resume-from"))
    add_path(group, "--resume-from", "A checkpoint to branch off from; it is only read",
             run.checkpoints.resume_from);
  const auto as_steps = [](CLI::Option* option) {
    option->type_name("FIRST:LAST")->delimiter(':')->transform(rewriting([](const std::string& text) {
      return std::to_string(count_from(text));
    }));
  };
  using Ends = std::pair<std::int64_t, std::int64_t>;
  if (is_free("--pass-over")) {
    const auto add_ranges = [&run](const std::vector<Ends>& ranges) {
      for (const auto& [first, last] : ranges) run.pass_over.push_back({first, last});
    };
    as_steps(
        group.add_option_function<std::vector<Ends>>("--pass-over", add_ranges, "Steps not to train on"));
  }
  if (is_free("--profile")) add_path(group, "--profile", "A trace of where the time goes", run.profile.file);
  if (is_free("--profile-steps")) {
    const auto set_window = [&run](const Ends& ends) { run.profile.steps = {ends.first, ends.second}; };
    as_steps(
        group.add_option_function<Ends>("--profile-steps", set_window, "Steps to trace; else the first 5"));
  }
}

}  // namespace detail

/// What the usual flags of a training program decide.
struct Flags {
  LaunchOptions launch{};
  RunOptions run{};
  std::filesystem::path data{};
  std::filesystem::path export_file{};
};

/// Adds the usual flags to `app`, which writes them to `flags` as it parses. What `flags` holds now are
/// the defaults.
inline void add_flags(CLI::App& app, Flags& flags) {
  detail::add_layout_flags(app, flags.launch, flags.run);
  detail::add_training_flags(app, flags.run);
  detail::add_storage_flags(app, flags.run, flags.data, flags.export_file);
  detail::add_advanced_flags(app, flags.launch, flags.run);
}

}  // namespace lockstep
