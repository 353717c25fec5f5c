// Where the ranks that a launcher started meet.
#pragma once

#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/launch/environment.hpp>

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>

namespace lockstep::detail {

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
