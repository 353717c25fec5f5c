#pragma once

#include <chrono>
#include <csignal>
#include <optional>
#include <string>
#include <vector>

namespace lockstep {

/// The exit status of a job that stopped early in good order and can be resumed: EX_TEMPFAIL.
inline constexpr int interrupted_status = 75;

/// Under `launch`, this leaves a run's loop once a signal or the time limit has paused it, so that code which
/// expects a finished run is not reached. `launch` turns it into `interrupted_status`. It is no
/// `std::exception`, so that a handler for errors lets it pass.
struct Interrupted {};

/// `automatic` is CUDA where LibTorch sees a GPU.
enum class DeviceChoice { automatic, cpu, cuda };

/// `automatic` is NCCL where each rank has a GPU of its own, and otherwise Gloo, with which ranks can share
/// one.
enum class Backend { automatic, gloo, nccl };

struct LaunchOptions {
  /// Ranks to start on this host. Ignored, with a warning, if a launcher has started several.
  int nproc = 1;
  DeviceChoice device = DeviceChoice::automatic;
  Backend backend = Backend::automatic;
  /// How long a rank waits for the others in a collective, and at the end of the job.
  std::chrono::milliseconds timeout = std::chrono::minutes(10);
  /// How long a rank waits for the others to start, and for NCCL to connect.
  std::chrono::milliseconds start_timeout = std::chrono::minutes(5);
  /// The interface between hosts, also NCCL's unless NCCL_SOCKET_IFNAME is set. Empty: for Gloo,
  /// GLOO_SOCKET_IFNAME, or else the one that leads to MASTER_ADDR.
  std::string network_interface{};
  /// What the process that started local ranks passes on to them.
  std::vector<int> forwarded_signals{SIGTERM, SIGINT, SIGUSR1, SIGHUP};
  /// On a CPU, has glibc keep freed memory for the next step, rather than return it to the system.
  bool keep_freed_memory = true;
  /// How long a rank waits for its turn in `main_first`, if that is longer than `timeout`.
  std::chrono::milliseconds main_first_timeout = std::chrono::hours(2);
  /// How often the ranks that `launch` has started are started again after a failure.
  int restarts = 0;
  /// How long a rank may give no sign of life. One that only computes or saves goes on giving them.
  std::chrono::milliseconds silence_timeout = std::chrono::seconds(30);
};

/// Fields that LaunchOptions also has mean the same here.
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
  std::chrono::milliseconds silence_timeout = LaunchOptions().silence_timeout;
};

enum class Reduce { sum, min, max };

}  // namespace lockstep
