#pragma once

#include <lockstep/comm/launch_options.hpp>

#include <chrono>
#include <optional>
#include <string>

namespace lockstep {

/// Those that LaunchOptions has too mean the same.
struct ConnectOptions {
  DeviceChoice device = DeviceChoice::automatic;
  Backend backend = Backend::automatic;
  /// The number of this rank's GPU. Left out: that of its local rank.
  std::optional<int> gpu{};
  std::chrono::milliseconds timeout = LaunchOptions().timeout;
  std::chrono::milliseconds start_timeout = LaunchOptions().start_timeout;
  std::chrono::milliseconds main_first_timeout = LaunchOptions().main_first_timeout;
  /// Where other hosts reach rank 0. Empty: its host name.
  std::string address{};
  std::string network_interface{};

  /// Lets a Run catch its default `stop.signals`. Any other list is caught anyway.
  bool catch_signals = false;
  bool keep_freed_memory = false;
  /// When the job fails, prints the cause, and ends this process unless it closes its connection within
  /// seconds.
  bool exit_on_failure = false;
};

}  // namespace lockstep
