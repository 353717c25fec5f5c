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

/// `variables` is any launcher that sets RANK and WORLD_SIZE as torchrun does.
enum class Launcher { local, torchrun, variables, open_mpi, slurm };

/// This process's part in a job that a launcher started.
struct Membership {
  Launcher launcher = Launcher::local;
  int rank = 0;
  int size = 1;
  /// Where the launcher leaves these out, the ranks work them out from their host names.
  std::optional<int> local_rank{};
  std::optional<int> local_size{};
};

/// The address of the c10d store that serves the rendezvous.
struct Endpoint {
  std::string host{};
  int port = 0;
  bool served_by_rank_0 = true;  ///< Otherwise the launcher serves it.
  bool one_host = false;         ///< Nothing needs to listen beyond loopback.
};

inline constexpr const char* loopback_address = "127.0.0.1";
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

struct RankVariables {
  std::string rank{}, size{}, local_rank{}, local_size{};
};

inline std::optional<Membership> read_membership(const Environment& environment, Launcher launcher,
                                                 const RankVariables& names) {
  const auto rank = number_variable(environment, names.rank);
  const auto size = number_variable(environment, names.size, 1);
  if (!rank && !size) return std::nullopt;
  require(rank && size, "launch: {} is set but {} is not; set both, or neither",
          rank ? names.rank : names.size, rank ? names.size : names.rank);
  const auto local_rank = number_variable(environment, names.local_rank);
  const auto local_size = number_variable(environment, names.local_size, 1);
  const auto require_below = [](const auto& name, auto value, const auto& limit_name, auto limit) {
    require(value < limit, "launch: {} is {} but {} is {}; ranks count from 0 to one less than the size",
            name, value, limit_name, limit);
  };
  require_below(names.rank, *rank, names.size, *size);
  if (local_rank) require_below(names.local_rank, *local_rank, names.size, *size);
  if (local_rank && local_size) require_below(names.local_rank, *local_rank, names.local_size, *local_size);
  require(local_size.value_or(1) <= *size, "launch: {} is {} but {} is {}; a host has at most all the ranks",
          names.local_size, local_size.value_or(1), names.size, *size);
  Membership member{.launcher = launcher, .rank = static_cast<int>(*rank), .size = static_cast<int>(*size)};
  if (local_rank) member.local_rank = static_cast<int>(*local_rank);
  if (local_size) member.local_size = static_cast<int>(*local_size);
  return member;
}

/// A batch script and the shell of an allocation have Slurm's variables too, but are one process each.
/// So is a step of one task, which may start local ranks.
inline std::optional<Membership> read_slurm_membership(const Environment& environment) {
  constexpr std::int64_t first_special_step = 0xfffffff0;
  const auto step = number_variable(environment, "SLURM_STEP_ID", -16, 0xffffffff);
  const bool is_script =
      step ? *step < 0 || *step >= first_special_step : environment("ENVIRONMENT") == "BATCH";
  if (!environment("SLURM_PROCID") || is_script) return std::nullopt;
  if (!step && environment("SLURM_PROCID") == "0" && environment("SLURM_JOB_ID") &&
      !environment("SLURM_NTASKS")) {
    return std::nullopt;
  }
  const char* size = environment("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  auto member = read_membership(environment, Launcher::slurm, {"SLURM_PROCID", size, "SLURM_LOCALID"});
  if (environment("SLURM_STEP_NUM_NODES") == "1") member->local_size = member->size;
  return member->size > 1 ? member : std::nullopt;
}

/// Nothing if no launcher started this process. Launchers nest, and the innermost counts: torchrun runs
/// under mpirun or srun, and mpirun under Slurm.
inline std::optional<Membership> find_membership(const Environment& environment) {
  if (const auto local = local_launcher_variable(environment)) {
    return Membership{Launcher::local, local->rank, local->size, local->rank, local->size};
  }
  const bool torchrun = environment("TORCHELASTIC_RUN_ID").has_value();
  const auto inner = read_membership(environment, torchrun ? Launcher::torchrun : Launcher::variables,
                                     {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"});
  if (inner && torchrun) return inner;
  auto outer = read_membership(environment, Launcher::open_mpi,
                               {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
                                "OMPI_COMM_WORLD_LOCAL_SIZE"});
  if (!outer) outer = read_slurm_membership(environment);
  if (inner && outer && inner->size <= outer->size) {
    require(inner->size == outer->size && inner->rank == outer->rank,
            "launch: RANK and WORLD_SIZE say rank {} of {}, but {} says rank {} of {}; unset the first two",
            inner->rank, inner->size,
            outer->launcher == Launcher::slurm ? "SLURM_PROCID" : "OMPI_COMM_WORLD_RANK", outer->rank,
            outer->size);
    return outer;
  }
  return inner ? inner : outer;
}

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

inline Endpoint find_rendezvous_endpoint(const Environment& environment, const Membership& member) {
  if (member.launcher == Launcher::local) {
    return {loopback_address, local_launcher_variable(environment)->port, false, true};
  }
  auto host = environment("MASTER_ADDR");
  auto port = number_variable(environment, "MASTER_PORT", 1, 65'535);
  const bool served_by_agent =
      member.launcher == Launcher::torchrun && environment("TORCHELASTIC_USE_AGENT_STORE") == "True";
  const bool one_host = member.local_size == member.size || host == "localhost" || host == loopback_address;
  if (one_host && !served_by_agent) host = loopback_address;

  std::optional<std::string> job;
  if (member.launcher == Launcher::slurm) {
    const auto hosts = environment("SLURM_STEP_NODELIST");
    if (!host && hosts) host = first_slurm_host(*hosts);
    job = environment("SLURM_JOB_ID");
    if (job) *job += "." + environment("SLURM_STEP_ID").value_or("");
  } else if (member.launcher == Launcher::open_mpi) {
    job = environment("PMIX_NAMESPACE");
  }
  if (!port && job) port = port_for_job(*job);

  require(host.has_value(),
          "launch: this is rank {} of {}, but MASTER_ADDR is not set; set it to rank 0's host", member.rank,
          member.size);
  require(port.has_value(),
          "launch: this is rank {} of {}, but MASTER_PORT is not set; set it to a free port on rank 0's host",
          member.rank, member.size);
  return {*host, static_cast<int>(*port), !served_by_agent, one_host};
}

}  // namespace lockstep::detail
