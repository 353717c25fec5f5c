#pragma once

#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/base/text.hpp>

#include <unistd.h>

#include <cstdint>
#include <cstdlib>
#include <functional>
#include <limits>
#include <optional>
#include <sstream>
#include <string>
#include <string_view>

namespace lockstep::detail {

/// Looks a variable up. An empty one counts as unset.
using Environment = std::function<std::optional<std::string>(const std::string& name)>;

inline std::optional<std::string> process_environment(const std::string& name) {
  const char* value = std::getenv(name.c_str());
  return value != nullptr && *value != '\0' ? std::optional<std::string>(value) : std::nullopt;
}

/// `variables` is any launcher that sets RANK and WORLD_SIZE as torchrun does. `mpi` is any whose variables
/// are of the kind that mpiexec sets. `host` is a program that calls `connect`.
enum class Launcher { local, torchrun, variables, mpi, slurm, host };

/// This process's part in a job that a launcher started.
struct Membership {
  Launcher launcher = Launcher::local;
  int rank = 0;
  int size = 1;
  /// Where the launcher leaves these out, the ranks work them out from their host names.
  std::optional<int> local_rank{};
  std::optional<int> local_size{};
  std::string source{};  ///< The variables that gave the rank and the size.
};

/// The address of the c10d store that serves the rendezvous.
struct Endpoint {
  std::string host{};
  int port = 0;
  bool served_by_rank_0 = true;  ///< Otherwise the launcher serves it.
  bool one_host = false;         ///< Nothing needs to listen beyond loopback.
};

inline constexpr const char* loopback_address = "127.0.0.1";

inline bool is_loopback(std::string_view host) { return host == "localhost" || host == loopback_address; }
/// Holds "LAUNCHER_PID RANK SIZE PORT" in the ranks that `launch` starts.
inline constexpr const char* local_launch_variable = "LOCKSTEP_LOCAL_RANK_OF";

struct LocalLaunch {
  pid_t launcher = 0;
  int rank = 0;
  int size = 0;
  int port = 0;
};

/// A program that a rank starts inherits the variable, but has another parent and is no rank.
inline std::optional<LocalLaunch> local_launcher_variable(const Environment& environment) {
  std::istringstream text(environment(local_launch_variable).value_or(""));
  LocalLaunch launch;
  text >> launch.launcher >> launch.rank >> launch.size >> launch.port;
  return text && launch.launcher == ::getppid() ? std::optional(launch) : std::nullopt;
}

inline std::optional<std::int64_t> number_variable(const Environment& environment, const std::string& name,
                                                   std::int64_t lowest = 0,
                                                   std::int64_t highest = std::numeric_limits<int>::max()) {
  const auto text = environment(name);
  if (!text) return std::nullopt;
  const auto value = parse_integer<std::int64_t>(*text);
  require(value && *value >= lowest && *value <= highest,
          "launch: {} is \"{}\"; give a whole number from {} to {}", name, *text, lowest, highest);
  return value;
}

}  // namespace lockstep::detail
