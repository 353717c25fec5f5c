// Which rank of which job this process is, by its launcher's variables.
#pragma once

#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <fmt/format.h>

#include <fcntl.h>
#include <unistd.h>

#include <cstdint>
#include <optional>
#include <string>

namespace lockstep::detail {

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
  Membership member{.launcher = launcher,
                    .rank = static_cast<int>(*rank),
                    .size = static_cast<int>(*size),
                    .source = names.rank + " and " + names.size};
  if (local_rank) member.local_rank = static_cast<int>(*local_rank);
  if (local_size) member.local_size = static_cast<int>(*local_size);
  return member;
}

inline bool has_terminal() {
  const int terminal = ::open("/dev/tty", O_RDONLY | O_CLOEXEC);
  return terminal >= 0 && ::close(terminal) == 0;
}

/// A batch script and a shell have Slurm's variables too, but are one process each.
inline bool is_outside_slurm_step(const Environment& environment, bool on_terminal) {
  constexpr std::int64_t first_special_step = 0xfffffff0;
  const auto step = number_variable(environment, "SLURM_STEP_ID", -16, 0xffffffff);
  const bool in_batch_job = environment("ENVIRONMENT") == "BATCH";
  if (!environment("SLURM_PROCID") || (step ? *step < 0 || *step >= first_special_step : in_batch_job))
    return true;
  if (environment("SLURM_PROCID") != "0") return false;
  const auto tasks = number_variable(environment, "SLURM_NTASKS");
  if (!step && environment("SLURM_JOB_ID") && !tasks) return true;
  // A job that was submitted from within a step inherits that step's variables.
  if (in_batch_job && tasks && number_variable(environment, "SLURM_STEP_NUM_TASKS") > tasks) return true;
  // In `srun --pty bash`, the other tasks' shells have exited.
  return environment("SLURM_PTY_PORT") && on_terminal &&
         environment("SLURM_TASK_PID") != std::to_string(::getpid());
}

inline std::optional<Membership> read_slurm_membership(const Environment& environment, bool on_terminal) {
  if (is_outside_slurm_step(environment, on_terminal)) return std::nullopt;
  const char* size = environment("SLURM_STEP_NUM_TASKS") ? "SLURM_STEP_NUM_TASKS" : "SLURM_NTASKS";
  auto member = read_membership(environment, Launcher::slurm, {"SLURM_PROCID", size, "SLURM_LOCALID"});
  if (environment("SLURM_STEP_NUM_NODES") == "1") member->local_size = member->size;
  return member->size > 1 ? member : std::nullopt;
}

inline std::optional<Membership> read_mpi_membership(const Environment& environment) {
  // PALS gives no size of its own.
  const RankVariables launchers[] = {
      {"OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK",
       "OMPI_COMM_WORLD_LOCAL_SIZE"},
      {"MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_RANK",
       "MV2_COMM_WORLD_LOCAL_SIZE"},
      {"PALS_RANKID", environment("PMI_SIZE") ? "PMI_SIZE" : "WORLD_SIZE", "PALS_LOCAL_RANKID",
       "PALS_LOCAL_SIZE"},
      {"PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"},
      {"FLUX_TASK_RANK", "FLUX_JOB_SIZE", "FLUX_TASK_LOCAL_ID"},
      {"JSM_NAMESPACE_RANK", "JSM_NAMESPACE_SIZE", "JSM_NAMESPACE_LOCAL_RANK"}};
  for (const auto& names : launchers) {
    if (!environment(names.rank)) continue;
    // srun sets these too, for its own tasks.
    if (names.rank == "PMI_RANK" && !environment(names.local_size) &&
        environment(names.rank) == environment("SLURM_PROCID") &&
        environment(names.size) == environment("SLURM_STEP_NUM_TASKS"))
      return std::nullopt;
    auto member = read_membership(environment, Launcher::mpi, names);
    if (!member->local_size && environment("FLUX_JOB_NNODES") == "1") member->local_size = member->size;
    return member;
  }
  return std::nullopt;
}

/// Or each of its processes would train alone.
inline void require_no_foreign_launcher(const Environment& environment) {
  const auto refuse_if = [&](const char* name, bool several) {
    require(!several || !environment(name),
            "launch: {} is {}, so this process is one of several, but its rank cannot be worked out; start "
            "it with "
            "torchrun --no-python, or set RANK, WORLD_SIZE, MASTER_ADDR and MASTER_PORT. To train alone, set "
            "RANK=0 "
            "and WORLD_SIZE=1",
            name, environment(name).value_or(""));
  };
  const auto nodes = environment("PET_NNODES");
  refuse_if("PET_NNODES", nodes != "1" && nodes != "1:1");
  refuse_if("SM_HOSTS", environment("SM_HOSTS").value_or("").find(',') != std::string::npos);
  refuse_if("PMI_ID", environment("PMI_PORT").has_value());
  // MPI_Init may set it to 0 in a process that is alone.
  refuse_if("PMIX_RANK", environment("PMIX_RANK") != "0" && !environment("SLURM_PROCID"));
}

/// Nothing if no launcher started this process. Launchers nest, and the innermost counts: torchrun runs
/// under mpirun or srun, and mpirun under Slurm.
inline std::optional<Membership> find_membership(const Environment& environment,
                                                 bool on_terminal = has_terminal()) {
  if (const auto local = local_launcher_variable(environment)) {
    return Membership{Launcher::local, local->rank, local->size, local->rank, local->size};
  }
  const bool torchrun = environment("TORCHELASTIC_RUN_ID").has_value();
  const auto read_inner = [&] {
    return read_membership(environment, torchrun ? Launcher::torchrun : Launcher::variables,
                           {"RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE"});
  };
  const bool has_rank = environment("RANK").has_value();
  if (has_rank && (torchrun || (environment("PALS_RANKID") && !environment("PMI_SIZE")))) return read_inner();
  auto outer = read_mpi_membership(environment);
  if (!outer) outer = read_slurm_membership(environment, on_terminal);
  // Many scripts export WORLD_SIZE, and leave the rank to their launcher.
  if (!has_rank && number_variable(environment, "WORLD_SIZE", 1) == (outer ? outer->size
                                                                     : environment("SLURM_PROCID") ? 1
                                                                                                   : 0))
    return outer;
  auto inner = read_inner();
  if (!inner && !outer) require_no_foreign_launcher(environment);
  if (!inner || !outer || inner->size > outer->size) return inner ? inner : outer;
  if (inner->size == outer->size && inner->rank == outer->rank) return outer;
  fail("launch: RANK and WORLD_SIZE say rank {} of {}, but {} say rank {} of {}; unset the first two",
       inner->rank, inner->size, outer->source, outer->rank, outer->size);
}

/// Variables that `launch` would refuse are no error here, since a program that calls `connect` reads none.
inline bool is_known_as_rank_0(const Environment& environment) {
  try {
    return find_membership(environment).value_or(Membership()).rank == 0;
  } catch (const OptionError&) {
    return false;
  }
}

}  // namespace lockstep::detail
