// Opt-in: needs MPI.
#pragma once

#include <lockstep/comm/connect.hpp>
#include <lockstep/comm/detail/membership.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <mpi.h>

#include <span>

namespace lockstep {

/// Collective over `communicator`, whose ranks the group takes. MPI is called only here, on this thread.
[[nodiscard]] inline Connection connect(MPI_Comm communicator, const ConnectOptions& options = {}) {
  int initialized = 0;
  int finalized = 0;
  MPI_Initialized(&initialized);
  MPI_Finalized(&finalized);
  detail::require<UsageError>(initialized != 0 && finalized == 0,
                              "connect: MPI is not running; call this between MPI_Init and MPI_Finalize");
  detail::require(communicator != MPI_COMM_NULL,
                  "connect: the communicator is MPI_COMM_NULL; call this only on its members");
  int is_inter = 0;
  MPI_Comm_test_inter(communicator, &is_inter);
  detail::require(is_inter == 0, "connect: the communicator is an intercommunicator; give an ordinary one");

  int rank = 0;
  int size = 0;
  int world_size = 0;
  MPI_Comm_rank(communicator, &rank);
  MPI_Comm_size(communicator, &size);
  MPI_Comm_size(MPI_COMM_WORLD, &world_size);
  if (const auto started =
          world_size == 1 ? detail::read_mpi_membership(detail::process_environment) : std::nullopt) {
    detail::require(started->size == 1,
                    "connect: {} say that there are {} processes, but MPI sees only this one; use the "
                    "mpiexec of the MPI that this program was built with",
                    started->source, started->size);
  }
  const auto broadcast = [&](std::span<char> bytes, int root) {
    const int code = MPI_Bcast(bytes.data(), static_cast<int>(bytes.size()), MPI_CHAR, root, communicator);
    detail::require<GroupError>(code == MPI_SUCCESS, "connect: MPI_Bcast failed with code {}", code);
  };
  return connect(rank, size, broadcast, options);
}

}  // namespace lockstep
