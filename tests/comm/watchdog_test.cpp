#include <lockstep/comm/detail/c10d.hpp>
#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/comm/detail/signals.hpp>
#include <lockstep/comm/launch.hpp>

#include <sys/resource.h>

#include <deque>
#include <iterator>
#include <set>

#include "support/errors.hpp"
#include "support/jobs.hpp"
#include "support/ranks.hpp"

namespace watchdog_test {
using namespace lockstep;
using namespace std::chrono_literals;
using lockstep::detail::ActivityScope;
using support::Json;
using support::Process;
using support::Says;

void sleep_for_good() { std::this_thread::sleep_for(10min); }

int misbehave(const Group& group, const std::string& trouble) {
  const ActivityScope place(group, "checkpoint");
  std::this_thread::sleep_for(1s);  // Long enough to be seen here.
  std::puts("trouble begins");
  std::fflush(stdout);
  const rlimit no_core{};
  ::setrlimit(RLIMIT_CORE, &no_core);
  if (trouble == "throw") throw std::runtime_error("the disk is on fire");
  if (trouble == "crash") std::raise(SIGSEGV);
  if (trouble == "kill") std::raise(SIGKILL);
  if (trouble == "freeze") std::raise(SIGSTOP);
  if (trouble == "stall") sleep_for_good();
  return trouble == "status" ? 3 : 0;
}

/// One rank misbehaves. Of the others, rank 2 is busy outside any collective and the rest wait in one.
const support::MainProgram troubled("troubled job", [](int argc, char** argv, const Json& job) {
  const LaunchOptions options{.nproc = job.value("ranks", 2),
                              .device = support::device_choice(),
                              .timeout = std::chrono::seconds(job.value("timeout", 100)),
                              .start_timeout = std::chrono::seconds(job.value("start_timeout", 100))};
  return launch(argc, argv, options, [&](Group& group) {
    lockstep::detail::note_step(group, 7);
    group.barrier();
    if (group.rank() == job.value("culprit", 1)) return misbehave(group, job.at("trouble"));
    if (group.rank() == 2) sleep_for_good();
    const ActivityScope place(group, "update");
    if (job.at("trouble") == "leave") group.barrier();
    const auto values = at::ones({4}, group.device());
    lockstep::detail::step_channel(group).all_reduce(values).wait();
    values.cpu();
    group.barrier();
    return 0;
  });
});

bool says(Process& process, const std::string& text) {
  return process.wait_until([&] { return process.output().find(text) != std::string::npos; });
}

/// What a process printed apart from the notes of the test, and those on starting Gloo. On a real GPU only
/// lockstep's lines count, since PyTorch logs NCCL's errors as soon as it sees them.
std::string complaint(const std::string& output) {
  const bool may_log = support::device().is_cuda() && std::getenv("LOCKSTEP_SIMULATED_GPUS") == nullptr &&
                       output.find("lockstep: ") != std::string::npos;
  std::istringstream lines(output);
  std::string rest;
  for (std::string line; std::getline(lines, line);) {
    if (may_log && !line.starts_with("lockstep: ")) continue;
    if (line != "trouble begins" && line.find("Gloo") == std::string::npos && !line.empty())
      rest += line + '\n';
  }
  return rest;
}

TEST_CASE("a failing rank ends a local job within 10 seconds, and the cause is all that is printed",
          "[comm][device]") {
  const auto [trouble, ranks, status, cause] = GENERATE(table<std::string, int, int, std::string>(
      {{"throw", 3, 1, "rank 1 failed: the disk is on fire"},
       {"crash", 3, 128 + SIGSEGV, "rank 1 was killed by SIGSEGV; it was last seen in checkpoint at step 7"},
       {"status", 2, 3, "rank 1 returned status 3"}}));
  Process job(troubled.command({{"trouble", trouble}, {"ranks", ranks}}));
  REQUIRE(says(job, "trouble begins"));
  CHECK(support::all_end({job.id()}));
  const auto outcome = job.wait();
  CHECK(outcome.status == status);
  CHECK(complaint(outcome.output) == "lockstep: " + cause + "\n");
}

TEST_CASE("with no launcher to help, every rank ends within 10 seconds and leads with the cause",
          "[comm][device][extra]") {
  const auto [trouble, culprit, cause] = GENERATE(table<std::string, int, std::string>(
      {{"throw", 0, "rank 0 failed: the disk is on fire"},
       {"kill", 0, "rank 0 has died; it was last seen in checkpoint at step 7"},
       {"kill", 1, "rank 1 has died; it was last seen in checkpoint at step 7"}}));
  const auto port = support::free_port();
  std::deque<Process> ranks;
  for (int rank = 0; rank < 3; ++rank) {
    ranks.emplace_back(troubled.command({{"trouble", trouble}, {"culprit", culprit}, {"ranks", 3}}),
                       support::slurm_task(rank, 3, port));
  }
  REQUIRE(says(ranks[culprit], "trouble begins"));
  CHECK(support::all_end({ranks[0].id(), ranks[1].id(), ranks[2].id()}));
  for (int rank = 0; rank < 3; ++rank) {
    CAPTURE(trouble, rank);
    const auto outcome = ranks[rank].wait();
    CHECK(outcome.status != 0);
    if (rank == culprit && trouble == "kill") continue;
    CHECK_THAT(complaint(outcome.output), Catch::Matchers::StartsWith("lockstep: " + cause));
  }
}

TEST_CASE("a stall names the missing ranks, and where each was last seen", "[comm][device][extra]") {
  const auto outcome = support::run(troubled.command({{"trouble", "freeze"}, {"ranks", 3}, {"timeout", 3}}));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output,
             Says({"rank 0 timed out after 3 s in a collective in update at step 7: ranks 1, 2 are missing",
                   "rank 1: last seen in checkpoint at step 7, and no longer answering\n",
                   "rank 2: last seen in the program's own code at step 7\n"}));
}

TEST_CASE("a frozen rank 0 is named although it serves the store", "[comm][device][extra]") {
  const auto port = support::free_port();
  const auto command = troubled.command({{"trouble", "freeze"}, {"culprit", 0}, {"timeout", 3}});
  const Process frozen(command, support::slurm_task(0, 2, port));
  const auto outcome = support::run(command, support::slurm_task(1, 2, port));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output,
             Says({"rank 1 timed out", "rank 0 has died, is frozen", "in checkpoint at step 7"}));
}

TEST_CASE("a rank that leaves while the others wait for it fails the job at once", "[comm][device]") {
  const auto outcome = support::run(troubled.command({{"trouble", "leave"}}));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output, Says({"rank 0: barrier, in update", "rank 1: the end of the job"}));
}

TEST_CASE("a start that fails is an error, never a run on fewer ranks", "[comm]") {
  const auto command = troubled.command({{"trouble", "leave"}, {"start_timeout", 1}});
  const auto alone = support::run(command, support::slurm_task(0, 3, support::free_port()));
  CHECK(alone.status == 1);
  CHECK_THAT(alone.output, Says({"rank 0 of 3 cannot join", "ranks 1, 2 did not come within 1 s"}));
  CHECK_THAT(alone.output,
             Says({"by SLURM_PROCID and SLURM_STEP_NUM_TASKS, and it is waiting for ranks 1, 2"}));
  const auto headless = support::run(command, support::slurm_task(1, 3, support::free_port()));
  CHECK(headless.status == 1);
  CHECK_THAT(headless.output, Says({"this is rank 1 of 3", "waiting for rank 0 at 127.0.0.1"}));

  const auto taken = lockstep::detail::listen_on_loopback(0);
  const auto refused = support::run(command, support::slurm_task(0, 2, std::to_string(taken.port)));
  ::close(taken.descriptor);
  CHECK(refused.status == 1);
  CHECK_THAT(refused.output, Says({"already in use", "MASTER_PORT"}));
}

const support::MainProgram preparing("preparing job", [](int argc, char** argv, const Json& job) {
  const LaunchOptions options{.nproc = 2,
                              .device = DeviceChoice::cpu,
                              .timeout = 2s,
                              .main_first_timeout = std::chrono::seconds(job.at("limit"))};
  return launch(argc, argv, options, [](Group& group) {
    group.main_first([&] { std::this_thread::sleep_for(group.is_main() ? 6s : 0s); });
  });
});

TEST_CASE("a rank that works alone in main_first has a limit of its own", "[comm][extra]") {
  Process patient_job(preparing.command({{"limit", 60}}));
  CHECK_THAT(support::run(preparing.command({{"limit", 3}})).output,
             Says({"after 3 s", "main_first_timeout", "rank 0 is missing"}));
  CHECK(patient_job.wait().status == 0);
}

const support::RankProgram file_limit("limit on open files", [](Group&, const Json&) {
  rlimit limit{};
  ::getrlimit(RLIMIT_NOFILE, &limit);
  return Json(limit.rlim_cur);
});

TEST_CASE("a rank raises its limit on open files to what its connections need", "[comm]") {
  using support::operator+;
  const support::TempDir results;
  support::run_ok(support::Arguments{"sh", "-c", R"(ulimit -S -n 100 && exec "$@")", "sh"} +
                  file_limit.command(2, Json::object(), results.path()));
  CHECK(support::RankProgram::read_results(2, results.path())[1] > 500);
}

/// Waits for a signal as a training loop would, unless it is deaf.
const support::MainProgram patient("patient job", [](int argc, char** argv, const Json& job) {
  return launch(argc, argv, {.nproc = 2, .device = DeviceChoice::cpu}, [&](Group& group) {
    const lockstep::detail::SignalWatch watch({SIGTERM, SIGINT, SIGUSR1});
    group.barrier();
    group.print("ready");
    while (group.all_reduce(watch.received(), Reduce::min) == 0) std::this_thread::sleep_for(10ms);
    group.print("all got {}", lockstep::detail::describe_signal(watch.received()));
    if (job.value("deaf", false)) sleep_for_good();
    if (!group.is_main()) lockstep::detail::state_of(group).interrupted = true;
  });
});

/// The local addresses of the listening TCP sockets of a process, in the kernel's hexadecimal.
std::vector<std::string> listening_addresses(pid_t id) {
  std::set<std::string> descriptors;
  for (const auto& entry : std::filesystem::directory_iterator(fmt::format("/proc/{}/fd", id))) {
    std::error_code closed;
    descriptors.insert(std::filesystem::read_symlink(entry, closed));
  }
  std::vector<std::string> addresses;
  for (const char* table : {"/proc/net/tcp", "/proc/net/tcp6"}) {
    std::ifstream file(table);
    for (std::string line; std::getline(file, line);) {
      std::istringstream words(line);
      const std::vector<std::string> column{std::istream_iterator<std::string>(words), {}};
      if (column.at(3) == "0A" && descriptors.contains(fmt::format("socket:[{}]", column.at(9)))) {
        addresses.push_back(column[1].substr(0, column[1].find(':')));
      }
    }
  }
  return addresses;
}

TEST_CASE("a local job listens on loopback only, and a signal to its launcher reaches every rank", "[comm]") {
  Process job(patient.command());
  REQUIRE(says(job, "ready"));
  auto processes = support::children_of(job);
  CHECK(processes.size() == 2);
  processes.push_back(job.id());
  CHECK_FALSE(listening_addresses(job.id()).empty());
  for (const auto id : processes) {
    for (const auto& address : listening_addresses(id)) CHECK(address == "0100007F");
  }
  ::kill(job.id(), SIGUSR1);
  const auto outcome = job.wait();
  CHECK(outcome.status == interrupted_status);
  CHECK(complaint(outcome.output) == "ready\nall got SIGUSR1\n");
}

TEST_CASE("one Ctrl-C asks a job to stop; a second, or the launcher's death, ends it with no orphan",
          "[comm]") {
  const int last_signal = GENERATE(SIGINT, SIGKILL);
  Process job(patient.command({{"deaf", true}}));
  REQUIRE(says(job, "ready"));
  const auto ranks = support::children_of(job);
  ::kill(-job.id(), SIGINT);
  REQUIRE(says(job, "all got SIGINT"));
  std::this_thread::sleep_for(500ms);
  CHECK(support::children_of(job) == ranks);
  ::kill(job.id(), last_signal);
  CHECK(job.wait().status == 128 + last_signal);
  CHECK(support::all_end(ranks));
}

}  // namespace watchdog_test
