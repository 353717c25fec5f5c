#include <lockstep/comm/detail/environment.hpp>
#include <lockstep/comm/detail/membership.hpp>
#include <lockstep/comm/detail/placement.hpp>
#include <lockstep/comm/detail/signals.hpp>

#include <catch2/matchers/catch_matchers.hpp>

#include <map>

#include "support/errors.hpp"
#include "support/faults.hpp"

namespace environment_test {
using namespace lockstep;
using namespace lockstep::detail;
using support::Says;

/// From "NAME=value NAME=value".
Environment variables(const std::string& assignments) {
  std::map<std::string, std::string> values;
  std::istringstream words(assignments);
  for (std::string word; words >> word;)
    values[word.substr(0, word.find('='))] = word.substr(word.find('=') + 1);
  return [values](const std::string& name) {
    return values.contains(name) ? std::optional(values.at(name)) : std::nullopt;
  };
}

std::string who(const std::string& assignments, bool on_terminal = false) {
  const auto member = find_membership(variables(assignments), on_terminal);
  return member ? fmt::format("{} of {}", member->rank, member->size) : "alone";
}

Endpoint where(const std::string& assignments) {
  const auto environment = variables(assignments);
  return find_rendezvous_endpoint(environment, *find_membership(environment));
}

TEST_CASE("each launcher's variables give the rank, and the innermost launcher counts", "[comm]") {
  CHECK(who("SLURM_PROCID=3 SLURM_NTASKS=4") == "3 of 4");
  CHECK(who("RANK=3 WORLD_SIZE=4 SLURM_PROCID=0 SLURM_NTASKS=1") == "3 of 4");
  CHECK(who("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4") == "3 of 4");
  CHECK(who("SLURM_PROCID=1 SLURM_NTASKS=8 SLURM_STEP_ID=2 SLURM_STEP_NUM_TASKS=2") == "1 of 2");
  CHECK(who("OMPI_COMM_WORLD_RANK=3 OMPI_COMM_WORLD_SIZE=4 SLURM_PROCID=1 SLURM_NTASKS=2") == "3 of 4");
  CHECK(who("TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=2 SLURM_PROCID=1 SLURM_NTASKS=2") == "0 of 2");
  CHECK(who("RANK=1 WORLD_SIZE=2 SLURM_PROCID=1 SLURM_NTASKS=2") == "1 of 2");
}

TEST_CASE("a batch script, an allocation's shell and a rank's own child are no ranks", "[comm]") {
  CHECK(who("") == "alone");
  CHECK(who("SLURM_JOB_ID=9 SLURM_NTASKS=4") == "alone");
  CHECK(who("SLURM_JOB_ID=9 SLURM_PROCID=0") == "alone");
  CHECK(who("SLURM_JOB_ID=9 SLURM_PROCID=0 SLURM_NTASKS=4 ENVIRONMENT=BATCH") == "alone");
  CHECK(who("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=4294967290") == "alone");
  CHECK(who("SLURM_PROCID=0 SLURM_NTASKS=4 SLURM_STEP_ID=0 ENVIRONMENT=BATCH") == "0 of 4");
  CHECK_FALSE(
      local_launcher_variable([](const std::string&) { return fmt::format("{} 1 2 80 3", ::getpid()); }));
}

TEST_CASE("half-set or contradictory variables get an error that names them", "[comm]") {
  const auto refuses = [](const std::string& assignments, const Says& message) {
    CHECK_THROWS_MATCHES(where(assignments), OptionError, message);
  };
  refuses("WORLD_SIZE=4", {"WORLD_SIZE is set but RANK is not"});
  refuses("SLURM_PROCID=3", {"SLURM_PROCID is set but SLURM_NTASKS is not"});
  refuses("OMPI_COMM_WORLD_RANK=3", {"OMPI_COMM_WORLD_SIZE is not"});
  refuses("RANK=4 WORLD_SIZE=4", {"RANK is 4 but WORLD_SIZE is 4"});
  refuses("RANK=1x WORLD_SIZE=4", {"RANK is \"1x\""});
  refuses("RANK=0 WORLD_SIZE=0", {"WORLD_SIZE is \"0\"", "from 1"});
  refuses("RANK=1 WORLD_SIZE=4 LOCAL_RANK=2 LOCAL_WORLD_SIZE=2",
          {"LOCAL_RANK is 2 but LOCAL_WORLD_SIZE is 2"});
  refuses("RANK=1 WORLD_SIZE=2 LOCAL_WORLD_SIZE=4", {"LOCAL_WORLD_SIZE is 4 but WORLD_SIZE is 2"});
  refuses("RANK=0 WORLD_SIZE=4 SLURM_PROCID=3 SLURM_NTASKS=4", {"RANK", "0 of 4", "SLURM_PROCID", "3 of 4"});
  refuses("RANK=1 WORLD_SIZE=4", {"MASTER_ADDR is not set"});
  refuses("RANK=1 WORLD_SIZE=4 MASTER_ADDR=localhost", {"MASTER_PORT is not set"});
  refuses("RANK=1 WORLD_SIZE=4 MASTER_ADDR=localhost MASTER_PORT=70000", {"MASTER_PORT is \"70000\""});
}

TEST_CASE("ranks meet where their launcher says, and on loopback if they share a host", "[comm]") {
  const std::string slurm =
      "SLURM_PROCID=3 SLURM_NTASKS=4 SLURM_JOB_ID=9 SLURM_STEP_NODELIST=gpu[03-05,09],cpu1 ";
  CHECK(where(slurm).host == "gpu03");
  CHECK_FALSE(where(slurm).one_host);
  CHECK(where(slurm + "SLURM_STEP_ID=0").port != where(slurm + "SLURM_STEP_ID=1").port);
  CHECK(where(slurm + "MASTER_ADDR=head").host == "head");
  CHECK(where(slurm + "MASTER_PORT=1234").port == 1234);
  CHECK(where(slurm + "SLURM_STEP_NUM_NODES=1").host == "127.0.0.1");
  CHECK(first_slurm_host("a,b[1-2]") == "a");
  CHECK(first_slurm_host("rack[1,3]-node[07-09]") == "rack1-node07");

  CHECK(where("OMPI_COMM_WORLD_RANK=1 OMPI_COMM_WORLD_SIZE=2 OMPI_COMM_WORLD_LOCAL_SIZE=2 PMIX_NAMESPACE=a")
            .one_host);
  const std::string torchrun = "TORCHELASTIC_RUN_ID=a RANK=0 WORLD_SIZE=2 MASTER_ADDR=head MASTER_PORT=1234 ";
  CHECK(where(torchrun).served_by_rank_0);
  CHECK_FALSE(where(torchrun + "TORCHELASTIC_USE_AGENT_STORE=True").served_by_rank_0);
}

TEST_CASE("the launchers of other MPIs are joined, ahead of Slurm", "[comm]") {
  const std::string proxy = " SLURM_PROCID=1 SLURM_NTASKS=2 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=2";
  for (const char* launcher :
       {"PMI_RANK=3 PMI_SIZE=4", "MV2_COMM_WORLD_RANK=3 MV2_COMM_WORLD_SIZE=4",
        "FLUX_TASK_RANK=3 FLUX_JOB_SIZE=4", "JSM_NAMESPACE_RANK=3 JSM_NAMESPACE_SIZE=4",
        "PALS_RANKID=3 PMI_SIZE=4", "PALS_RANKID=3 WORLD_SIZE=4", "PALS_RANKID=3 RANK=3 WORLD_SIZE=4"}) {
    CAPTURE(launcher);
    CHECK(who(launcher) == "3 of 4");
    CHECK(who(launcher + proxy) == "3 of 4");
  }
  CHECK(where("PMI_RANK=1 PMI_SIZE=2 SLURM_JOB_ID=9 SLURM_STEP_NODELIST=a,b" + proxy).host == "a");
  CHECK(where("FLUX_TASK_RANK=1 FLUX_JOB_SIZE=2 FLUX_JOB_NNODES=1 FLUX_JOB_ID=x").one_host);
  CHECK_THROWS_MATCHES(who("RANK=0 WORLD_SIZE=1 PMI_RANK=3 PMI_SIZE=4"), OptionError,
                       Says({"rank 3 of 4", "unset the first two"}));
}

TEST_CASE("a launcher that cannot be joined is refused", "[comm]") {
  for (const std::string launcher : {"PET_NNODES=2", "PET_NNODES=1:4", "SM_HOSTS=[a,b]",
                                     "PMI_ID=1 PMI_PORT=a:1", "PMIX_RANK=1", "PALS_RANKID=1"}) {
    CHECK_THROWS_MATCHES(who(launcher), OptionError,
                         Says({launcher.substr(0, launcher.find('=')), "WORLD_SIZE"}));
    CHECK(who(launcher + " RANK=0 WORLD_SIZE=1") == "0 of 1");
    CHECK_FALSE(is_known_as_rank_0(variables(launcher)));
  }
  CHECK(who("PET_NNODES=1 SM_HOSTS=[a] PMIX_RANK=0") == "alone");
  CHECK_THROWS_MATCHES(where("PMI_RANK=1 PMI_SIZE=4 MPI_LOCALNRANKS=2"), OptionError,
                       Says({"PMI_RANK", "MASTER_ADDR"}));
}

TEST_CASE("Slurm's variables count only for the tasks that they are about", "[comm]") {
  const std::string step =
      "SLURM_JOB_ID=9 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=4 SLURM_PROCID=0 SLURM_NTASKS=4 ";
  CHECK(who(step + "SLURM_PTY_PORT=1", true) == "alone");
  CHECK(who(step + "SLURM_PTY_PORT=1 PMI_RANK=0 PMI_SIZE=4", true) == "alone");
  CHECK(who(step + "SLURM_PTY_PORT=1", false) == "0 of 4");
  CHECK(who(step + fmt::format("SLURM_PTY_PORT=1 SLURM_TASK_PID={}", ::getpid()), true) == "0 of 4");
  CHECK(who(step + "SLURM_NTASKS=1 ENVIRONMENT=BATCH") == "alone");
  CHECK(who(step + "WORLD_SIZE=4") == "0 of 4");
  CHECK_THROWS_MATCHES(who(step + "WORLD_SIZE=8"), OptionError, Says({"WORLD_SIZE is set but RANK"}));
  CHECK_THROWS_MATCHES(where(step + "SLURM_STEP_NODELIST=a,b SLURMD_NODENAME=b"), OptionError,
                       Says({"MASTER_ADDR=b"}));
}

TEST_CASE("localhost means one host only if nothing says otherwise", "[comm]") {
  const std::string head = "RANK=0 WORLD_SIZE=16 MASTER_ADDR=localhost MASTER_PORT=1234 ";
  CHECK(where(head).one_host);
  CHECK_FALSE(where(head + "LOCAL_WORLD_SIZE=8").one_host);
  CHECK_FALSE(where(head + "GLOO_SOCKET_IFNAME=eth1").one_host);
  CHECK(where(head + "LOCAL_WORLD_SIZE=8 GLOO_SOCKET_IFNAME=lo").one_host);
}

RankAffinity affinity(char host, int first_core, int cores) {
  RankAffinity made{.host = {host}};
  for (int core = first_core; core < first_core + cores; ++core) CPU_SET(core, &made.cores);
  return made;
}

TEST_CASE("local ranks share the cores without oversubscribing them", "[comm]") {
  const std::vector<RankAffinity> affinities{affinity('a', 0, 16), affinity('b', 0, 4), affinity('a', 0, 16),
                                             affinity('b', 4, 4)};
  CHECK(share_of_threads(8, 0, affinities) == 4);
  CHECK(share_of_threads(1, 0, affinities) == 1);
  CHECK(share_of_threads(8, 3, affinities) == 4);
}

TEST_CASE("local ranks are counted where a launcher gives none, or gives all the same", "[comm]") {
  const std::vector<RankAffinity> affinities{affinity('a', 0, 1), affinity('b', 0, 1), affinity('a', 0, 1),
                                             affinity('b', 0, 1)};
  const auto of_rank_2 = [&](const std::vector<int>& given) {
    Membership member{.rank = 2, .size = 4};
    if (given[2] >= 0) member.local_rank = given[2];
    member = with_local_ranks(member, affinities, Hosts({"a", "b", "a", "b"}), given);
    return std::pair(*member.local_rank, *member.local_size);
  };
  CHECK(of_rank_2({-1, -1, -1, -1}) == std::pair(1, 2));
  CHECK(of_rank_2({0, 0, 0, 0}) == std::pair(1, 2));
  CHECK(of_rank_2({1, 0, 0, 1}) == std::pair(0, 2));
}

TEST_CASE("a rank takes the GPU of its local rank, and a missing one is an error", "[comm]") {
  Membership member{.rank = 7, .size = 8, .local_rank = 3, .local_size = 4};
  CHECK(choose_gpu({}, member, 4) == 3);
  CHECK_FALSE(choose_gpu({}, member, 0));
  CHECK_FALSE(choose_gpu({.device = DeviceChoice::cpu}, member, 4));
  CHECK(choose_gpu({.backend = Backend::gloo}, member, 2) == 1);

  CHECK_THROWS_MATCHES(choose_gpu({.device = DeviceChoice::cuda}, member, 0), OptionError, Says({"no GPU"}));
  CHECK(choose_gpu({}, member, 1) == 0);
}

TEST_CASE("NCCL needs a GPU for each rank", "[comm]") {
  CHECK_FALSE(obstacle_to_nccl({"a/0", "a/1", "b/0"}));
  CHECK_THAT(*obstacle_to_nccl({"a/0", "a/1", "a/0"}), Says({"ranks 0 and 2", "same GPU"}));
}

TEST_CASE("a bad launch option is named with its value", "[comm]") {
  CHECK_THROWS_MATCHES(validate_launch(LaunchOptions{.nproc = 0}), OptionError, Says({"nproc is 0"}));
  CHECK_THROWS_MATCHES(validate_launch(LaunchOptions{.timeout = {}}), OptionError, Says({"timeout is 0"}));
  CHECK_THROWS_MATCHES(validate_launch(LaunchOptions{.device = DeviceChoice::cpu, .backend = Backend::nccl}),
                       OptionError, Says({"nccl", "cpu"}));
  CHECK_THROWS_MATCHES(SignalWatch({SIGKILL}), OptionError, Says({"SIGKILL cannot be caught"}));
}

TEST_CASE("the user's signal handler is still called during a watch, and is put back", "[comm]") {
  static volatile std::sig_atomic_t calls = 0;
  const auto handler = +[](int) { calls = calls + 1; };
  const auto original = std::signal(SIGUSR2, handler);
  {
    const SignalWatch outer({SIGUSR2});
    CHECK(outer.received() == 0);
    std::raise(SIGUSR2);
    CHECK(outer.received() == SIGUSR2);
    CHECK(SignalWatch({SIGUSR2}).received() == 0);
    std::raise(SIGUSR2);
  }
  CHECK(calls == 2);
  CHECK(std::signal(SIGUSR2, original) == handler);
}

}  // namespace environment_test
