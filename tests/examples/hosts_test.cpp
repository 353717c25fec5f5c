// The examples that make their own data, and groups from real MPI communicators.
#include <catch2/generators/catch_generators.hpp>

#include <csignal>

#include "examples/mpiexec.hpp"
#include "examples/output.hpp"
#include "support/errors.hpp"
#include "support/jobs.hpp"

namespace hosts_test {
using namespace support;

Arguments ppo(int ranks) { return {example("ppo"), "--device", "cpu", "--nproc", std::to_string(ranks)}; }
Arguments solver(int ranks) {
  return mpiexec(EXAMPLE_MPIEXEC, ranks) + Arguments{example("mpi_solver"), "--device", "cpu"};
}

TEST_CASE("ppo balances CartPole within 3 minutes", "[examples]") {
  CHECK(number_after("mean return ", run_ok(ppo(2), {.time_limit = std::chrono::minutes(3)})) >= 475);
}

TEST_CASE("mpi_solver's surrogate is far better than predicting no change", "[examples]") {
  CHECK(number_after("later state: ", run_ok(solver(2))) < 0.25);
}

TEST_CASE("ppo and mpi_solver export the same bytes on 1 to 4 ranks, and across a kill", "[examples]") {
  const bool is_ppo = GENERATE(true, false);
  CAPTURE(is_ppo);
  const TempDir folder;
  const auto command = [&](int ranks, const std::string& name) {
    return (is_ppo ? ppo(ranks) + Arguments{"--steps", "10", "--micro-batch", "128"}
                   : solver(ranks) + Arguments{"--steps", "150"}) +
           Arguments{"--full-determinism", "--export", folder / name};
  };
  for (const int ranks : {1, 2, 3, 4}) {
    run_ok(command(ranks, std::to_string(ranks)));
    CHECK((read_file(folder / std::to_string(ranks)) == read_file(folder / "1")));
  }

  const Arguments saving{"--checkpoint-dir", folder / "run", "--checkpoint-every", "2"};
  Process job(command(3, "resumed") + saving);
  REQUIRE(job.wait_until([&] { return std::filesystem::exists(folder / "run/step-0000000002"); }));
  auto victim = job.id();
  while (!children_of(victim).empty()) victim = children_of(victim).back();
  ::kill(victim, SIGKILL);
  REQUIRE(job.wait().status != 0);
  CHECK_THAT(run_ok(command(2, "resumed") + saving), Says({"resumed after step"}));
  CHECK((read_file(folder / "resumed") == read_file(folder / "1")));
}

TEST_CASE("a group has the ranks of its communicator, under Open MPI and MPICH", "[examples]") {
  const auto [program, launcher, other_launcher] = GENERATE(table<std::string, std::string, std::string>(
      {{TESTS_DIR "/halves_openmpi", OPENMPI_MPIEXEC, MPICH_MPIEXEC},
       {TESTS_DIR "/halves_mpich", MPICH_MPIEXEC, ""}}));
  CHECK_THAT(run_ok(mpiexec(launcher, 3) + Arguments{program}),
             Says({"between MPI_Init and", "MPI_COMM_NULL", "group of [2, 0]", "group of [1]",
                   "group of [0, 1, 2]"}));
  if (other_launcher.empty()) return;
  const Arguments on_loopback{"env", "OMPI_MCA_pml=ob1", "OMPI_MCA_btl=self", program};
  CHECK_THAT(run(mpiexec(other_launcher, 2) + on_loopback).output, Says({"MPI sees only this one"}));
}

}  // namespace hosts_test
