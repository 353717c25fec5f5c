// The even ranks of MPI_COMM_WORLD make one group, and the odd ranks another. Each prints what it sees.
#include <fmt/ranges.h>

#include <lockstep/comm/mpi.hpp>

int main(int argc, char** argv) {
  const auto attempt = [](MPI_Comm communicator) {
    try {
      const auto connection = lockstep::connect(communicator, {.device = lockstep::DeviceChoice::cpu});
      int rank = 0;
      MPI_Comm_rank(MPI_COMM_WORLD, &rank);
      connection.group().print("group of {}", connection.group().all_gather(rank));
    } catch (const lockstep::Error& error) {
      fmt::print("{}\n", error.what());
    }
  };
  attempt(MPI_COMM_WORLD);
  MPI_Init(&argc, &argv);
  int rank = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm half = MPI_COMM_NULL;
  attempt(half);
  MPI_Comm_split(MPI_COMM_WORLD, rank % 2, -rank, &half);
  attempt(half);
  attempt(MPI_COMM_WORLD);
  MPI_Comm_free(&half);
  MPI_Finalize();
}
