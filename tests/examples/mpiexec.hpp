#pragma once

#include <string>

#include "support/process.hpp"

namespace support {

/// For either MPI: on this host's loopback and shared memory, as root too, and with more ranks than cores.
inline Arguments mpiexec(const std::string& program, int ranks) {
  const bool is_hydra = run_ok({program, "--version"}).find("HYDRA") != std::string::npos;
  const Arguments hydra{
      "env", "FI_PROVIDER=tcp", "FI_TCP_IFACE=lo", "UCX_TLS=self,sm", program, "-launcher", "fork", "-iface",
      "lo"};
  const Arguments open_mpi{"env",
                           "OMPI_MCA_pml=ob1",
                           "OMPI_MCA_btl=self,tcp",
                           "OMPI_MCA_btl_tcp_if_include=lo",
                           "OMPI_MCA_mpi_yield_when_idle=1",
                           program,
                           "--allow-run-as-root",
                           "--host",
                           "localhost:8",
                           "--bind-to",
                           "none"};
  return (is_hydra ? hydra : open_mpi) + Arguments{"-n", std::to_string(ranks)};
}

}  // namespace support
