#pragma once

#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/text.hpp>

#include <sys/socket.h>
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
/// Holds "LAUNCHER_PID RANK SIZE PORT NOTES" in the ranks that `launch` starts.
inline constexpr const char* local_launch_variable = "LOCKSTEP_LOCAL_RANK_OF";

struct LocalLaunch {
  pid_t launcher = 0;
  int rank = 0;
  int size = 0;
  int port = 0;
  int notes = -1;  ///< The descriptor of the SharedNotes.
};

/// A program that a rank starts inherits the variable, but has another parent and is no rank.
inline std::optional<LocalLaunch> local_launcher_variable(const Environment& environment) {
  std::istringstream text(environment(local_launch_variable).value_or(""));
  LocalLaunch launch;
  text >> launch.launcher >> launch.rank >> launch.size >> launch.port >> launch.notes;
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

// Where the ranks that a launcher started meet.

/// The first name in a Slurm host list, such as "gpu03" in "gpu[03-05,09],cpu1".
inline std::string first_slurm_host(std::string_view list) {
  std::string host;
  bool in_brackets = false;
  bool past_first_number = false;
  for (const char letter : list) {
    if (letter == '[' || letter == ']') {
      in_brackets = letter == '[';
      past_first_number = false;
    } else if (in_brackets && (letter == ',' || letter == '-')) {
      past_first_number = true;
    } else if (letter == ',') {
      break;
    } else if (!past_first_number) {
      host += letter;
    }
  }
  return host;
}

/// The same on every rank of a job, and seldom the same for two jobs. Below the ephemeral ports.
inline int port_for_job(std::string_view job) {
  constexpr int first_port = 15'000;
  constexpr int ports = 14'009;
  int hash = 0;
  for (const char letter : job) hash = (hash * 131 + static_cast<unsigned char>(letter)) % ports;
  return first_port + hash;
}

/// Text that all ranks of the job share, if their launcher gives any.
inline std::optional<std::string> job_name(const Environment& environment, const Membership& member) {
  auto slurm_job = environment("SLURM_JOB_ID");
  if (member.launcher == Launcher::slurm && slurm_job)
    return *slurm_job + "." + environment("SLURM_STEP_ID").value_or("");
  if (member.launcher != Launcher::mpi) return std::nullopt;
  for (const char* name : {"PMIX_NAMESPACE", "PALS_APID"}) {
    if (auto job = environment(name)) return job;
  }
  // Hydra names no job, but the ranks of a host talk to one proxy.
  const auto channel = number_variable(environment, "PMI_FD");
  ucred proxy{};
  socklen_t length = sizeof(proxy);
  if (channel && member.local_size == member.size &&
      ::getsockopt(static_cast<int>(*channel), SOL_SOCKET, SO_PEERCRED, &proxy, &length) == 0)
    return std::to_string(proxy.pid);
  for (const char* name : {"FLUX_JOB_ID", "LSB_JOBID", "PBS_JOBID"}) {
    if (auto job = environment(name)) return job;
  }
  return slurm_job;
}

/// Gloo's interface: the option, or else the variable. Empty if neither names one.
inline std::string named_interface(const Environment& environment, const std::string& option) {
  const auto names = option.empty() ? environment("GLOO_SOCKET_IFNAME").value_or("") : option;
  return names.substr(0, names.find(','));
}

inline Endpoint find_rendezvous_endpoint(const Environment& environment, const Membership& member,
                                         const std::string& network_interface = {}) {
  if (member.launcher == Launcher::local) {
    return {loopback_address, local_launcher_variable(environment)->port, false, true};
  }
  auto host = environment("MASTER_ADDR");
  auto port = number_variable(environment, "MASTER_PORT", 1, 65'535);
  const bool served_by_agent =
      member.launcher == Launcher::torchrun && environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  // Some launchers tell the first host "localhost", and the others its name.
  const auto interface = named_interface(environment, network_interface);
  const bool may_be_one_host = interface.empty() ? !member.local_size : interface == "lo";
  const bool one_host =
      member.local_size == member.size || (may_be_one_host && is_loopback(host.value_or("")));
  if (one_host && !served_by_agent) host = loopback_address;

  if (const auto hosts = environment("SLURM_STEP_NODELIST");
      !host && hosts && member.launcher == Launcher::slurm) {
    host = first_slurm_host(*hosts);
    const auto here = environment("SLURMD_NODENAME").value_or(*host);
    require(member.rank != 0 || here == *host,
            "launch: rank 0 is on {}, but the others look for it on {}, the first of SLURM_STEP_NODELIST; "
            "set MASTER_ADDR={}",
            here, *host, here);
  }
  if (const auto job = job_name(environment, member); !port && job) port = port_for_job(*job);

  require(host.has_value(),
          "launch: this is rank {} of {}, by {}, but MASTER_ADDR is not set; set it to rank 0's host",
          member.rank, member.size, member.source);
  require(port.has_value(),
          "launch: this is rank {} of {}, by {}, but MASTER_PORT is not set; set it to a free port on rank "
          "0's host",
          member.rank, member.size, member.source);
  return {*host, static_cast<int>(*port), !served_by_agent, one_host};
}

}  // namespace lockstep::detail
