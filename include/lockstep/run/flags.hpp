#pragma once

// Opt-in: needs CLI11.

#include <lockstep/comm/launch.hpp>
#include <lockstep/comm/launch_options.hpp>
#include <lockstep/detail/launch/flag_groups.hpp>
#include <lockstep/run/number_flags.hpp>
#include <lockstep/run/options.hpp>
#include <lockstep/run/run.hpp>

#include <CLI/CLI.hpp>

#include <filesystem>

namespace lockstep {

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
}

}  // namespace lockstep
