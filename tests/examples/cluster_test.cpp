// The gpt example under real launchers, and under every kind of disturbance.
#include <catch2/catch_get_random_seed.hpp>
#include <catch2/generators/catch_generators.hpp>
#include <catch2/matchers/catch_matchers.hpp>

#include <csignal>
#include <deque>
#include <random>

#include "examples/long_training.hpp"
#include "examples/mpiexec.hpp"
#include "support/errors.hpp"
#include "support/jobs.hpp"

namespace cluster_test {
using namespace std::chrono_literals;
using support::Arguments;
using support::operator+;
using support::Process;
using support::Says;
using support::torchrun;
using support::Training;
using support::words;

Arguments mpirun() { return support::mpiexec(OPENMPI_MPIEXEC, 2); }

TEST_CASE("an elastic torchrun job loses a host and gains one, with no checkpoint interval", "[cluster]") {
  const Training training;
  const auto port = support::free_port();
  const auto node = [&](int hosts_rendezvous) {
    const auto flags = fmt::format(
        "--nnodes 1:2 --max-restarts 3 --rdzv-conf is_host={},last_call_timeout=1,"
        "keep_alive_interval=1,keep_alive_max_attempt=5",
        hosts_rendezvous);
    return words("env GLOO_SOCKET_IFNAME=lo TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1") + torchrun(port, flags) +
           training.command(training.logging());
  };
  Process first(node(1));
  REQUIRE(training.logs(1, first));
  const auto joins = [&](Process& other) {
    const auto resumes = first.output().rfind("resumed after");
    return other.wait_until([&] {
      return !support::children_of(other).empty() && first.output().rfind("resumed after") != resumes;
    }) && training.logs(5, first);
  };
  {
    Process second(node(0));
    REQUIRE(joins(second));
    const auto done = training.logged();
    ::kill(support::children_of(second).at(0), SIGKILL);
    ::kill(second.id(), SIGKILL);
    REQUIRE(training.saves_after(done - 1, first));
  }
  REQUIRE(training.logs(5, first));
  Process third(node(0));
  REQUIRE(joins(third));
  ::kill(first.id(), SIGTERM);
  CHECK_THAT(first.wait().output, Says({"rank 1 has died"}));
  CHECK(training.matches_unbroken_run());
}

TEST_CASE("mpirun trains to the same bytes, and its death leaves no orphan", "[cluster]") {
  const Training training;
  Process job(mpirun() + training.command("--checkpoint-every 5"));
  const bool saves = training.saves_after(0, job);
  INFO(job.output());
  REQUIRE(saves);
  const auto ranks = support::children_of(job);
  CHECK(ranks.size() == 2);
  ::kill(job.id(), SIGKILL);
  REQUIRE(support::all_end(ranks));

  const auto flags = fmt::format("--stop-after {}", training.saved() + 5);
  CHECK_THAT(support::run_ok(mpirun() + training.command(flags)), Says({"resumed after step"}));
  CHECK(training.matches_unbroken_run());
}

TEST_CASE("MPICH's mpiexec starts one job, and nproc is obeyed or told of", "[cluster]") {
  const Training training;
  const auto three =
      support::run_ok(support::mpiexec(MPICH_MPIEXEC, 3) + training.command("--stop-after 5 --nproc 2"));
  CHECK_THAT(three, Says({"nproc is 2", "PMI_RANK and PMI_SIZE say that 3 ranks"}));
  CHECK(three.find("stopped after step 5") == three.rfind("stopped after step 5"));
  CHECK(three.find("resumed") == std::string::npos);

  Process one(words("env RANK=0 WORLD_SIZE=1") + training.command("--nproc 2 --checkpoint-every 5"));
  REQUIRE(training.saves_after(5, one));
  CHECK(support::children_of(one).size() == 2);
  ::kill(one.id(), SIGTERM);
  CHECK(one.wait().status == 75);
  CHECK(training.matches_unbroken_run());
}

TEST_CASE("tasks with Slurm's variables train together, and a signal to one stops them all", "[cluster]") {
  const Training training;
  const auto port = support::free_port();
  std::deque<Process> tasks;
  for (int rank = 0; rank < 3; ++rank) {
    tasks.emplace_back(training.command("--checkpoint-every 5 --nproc 8"),
                       support::slurm_task(rank, 3, port));
  }
  REQUIRE(training.saves_after(0, tasks[0]));
  ::kill(tasks[2].id(), SIGUSR1);
  for (auto& task : tasks) CHECK(task.wait().status == 75);
  CHECK_THAT(tasks[0].output(), Says({fmt::format("interrupted after step {}\n", training.saved())}));
  CHECK(training.matches_unbroken_run());
}

TEST_CASE("a rank that an earlier start has left waiting does not join a job with other flags", "[cluster]") {
  const Training training;
  const auto port = support::free_port();
  const auto rank = [&](int number, const std::string& flags) {
    return words(fmt::format("env RANK={} WORLD_SIZE=2 MASTER_ADDR=127.0.0.1 MASTER_PORT={}", number, port)) +
           training.command(
               fmt::format("--stop-after 2 --log {}/log{} {}", training.folder().string(), number, flags));
  };
  const bool is_stale = GENERATE(true, false);
  Process second(rank(1, is_stale ? "--sample-length 5" : "--sample-length 6")),
      first(rank(0, "--sample-length 6"));
  for (const auto& outcome : {first.wait(), second.wait()}) {
    CHECK(outcome.status == (is_stale ? 1 : 0));
    if (is_stale) CHECK_THAT(outcome.output, Says({"rank 1 has the arguments", "earlier start"}));
  }
}

TEST_CASE("ranks that were given different options are refused, with the difference", "[cluster]") {
  const Training training;
  const auto port = support::free_port();
  Process first(training.command("--seed 1"), support::slurm_task(0, 2, port));
  Process second(training.command("--seed 2"), support::slurm_task(1, 2, port));
  for (const auto& outcome : {first.wait(), second.wait()}) {
    CHECK(outcome.status == 1);
    CHECK_THAT(outcome.output, Says({"seed differs", "rank 0: 1", "rank 1: 2"}));
  }
}

/// A network namespace, held by a process of its own, so that it has no name to clean up.
class Host {
 public:
  Host() {
    const auto ours = std::filesystem::read_symlink("/proc/self/ns/net");
    const bool made = holder_.wait_until([&] {
      std::error_code ended;
      const auto theirs = std::filesystem::read_symlink(fmt::format("/proc/{}/ns/net", id()), ended);
      return !ended && theirs != ours;
    });
    if (!made) throw std::runtime_error("cannot make a network namespace: " + holder_.output());
    ip("link set lo up");
  }

  pid_t id() const { return holder_.id(); }
  Arguments inside() const { return words(fmt::format("nsenter --net --target {}", id())); }
  void ip(const std::string& command) const { support::run_ok(inside() + words("ip " + command)); }

 private:
  Process holder_{words("unshare --net sleep 900")};
};

/// Hosts at 192.0.2.1 and up, each with a link named wire to a bridge. Needs root.
class Network {
 public:
  explicit Network(int hosts) : hosts_(hosts) {
    bridge_.ip("link add switch up type bridge");
    for (int number = 1; const auto& host : hosts_) {
      bridge_.ip(fmt::format("link add port{} up master switch type veth peer name wire netns {}", number,
                             host.id()));
      host.ip(fmt::format("address add 192.0.2.{}/24 dev wire", number++));
      host.ip("link set wire up");
    }
  }

  const Host& operator[](int host) const { return hosts_[host]; }

  /// `placement` has the host of each rank.
  std::deque<Process> start(const std::vector<int>& placement, const Arguments& command) const {
    std::deque<Process> ranks;
    for (const int host : placement) {
      const auto variables = fmt::format("env RANK={} WORLD_SIZE={} MASTER_ADDR=192.0.2.1 MASTER_PORT=29500",
                                         ranks.size(), placement.size());
      ranks.emplace_back(hosts_[host].inside() + words(variables) + command);
    }
    return ranks;
  }

 private:
  Host bridge_;
  std::deque<Host> hosts_;
};

TEST_CASE("gpt exports the same bytes on one host, and on hosts of 1, 2 and 3 ranks", "[.][network]") {
  const support::TempDir folder;
  const auto gpt = [&](const std::string& name, const std::string& flags) {
    return Arguments{support::example("gpt"), "--export", folder / name} +
           words("--device cpu --full-determinism --steps 5 --batch 34 --micro-batch 2 --sample-length 0 " +
                 flags);
  };
  support::run_ok(gpt("one", "--nproc 2"));
  const Network network(3);
  for (const auto& placement : {std::vector{0, 1, 1, 2, 2, 2}, std::vector{0, 1, 2, 0, 1, 0}}) {
    for (const auto* flags : {"", "--shard-optimizer"}) {
      CAPTURE(placement, flags);
      for (auto& rank : network.start(placement, gpt("several", flags))) REQUIRE(rank.wait().status == 0);
      CHECK((support::read_file(folder / "several") == support::read_file(folder / "one")));
      std::filesystem::remove(folder / "several");
    }
  }
}

TEST_CASE("a cut link is found in about 30 seconds, loses at most a step, and changes no byte",
          "[.][network]") {
  const Network hosts(2);
  const Training training;
  const auto start = [&](const std::string& flags) {
    return hosts.start({0, 1}, training.command(training.logging() + flags));
  };

  auto cut = start("");
  REQUIRE(training.logs(20, cut[0]));
  // The store listens on 192.0.2.1 alone.
  CHECK_THAT(support::read_file(fmt::format("/proc/{}/net/tcp", hosts[0].id())),
             Says({"010200C0:733C 00000000:0000 0A"}));
  hosts[1].ip("link set wire down");
  CHECK(support::all_end({cut[0].id(), cut[1].id()}, 45s));
  CHECK(training.saved() >= training.logged() - 1);
  for (auto& rank : cut) CHECK(rank.wait().status == 1);
  CHECK_THAT(cut[0].output(), Says({"rank 1 has been silent for 30 s"}));
  CHECK_THAT(cut[1].output(), Says({"rank 0", "cannot be reached"}));

  hosts[1].ip("link set wire up");
  for (auto& rank : start(fmt::format("--stop-after {}", training.saved() + 5)))
    CHECK(rank.wait().status == 0);
  CHECK(training.matches_unbroken_run());
}

enum class Event { kill, terminate, interrupt, warn, pause, freeze };

/// Starts the training, lets one random event befall one of its processes, and checks how it ends.
void disturb(const Training& training, std::mt19937_64& random) {
  const auto ranks = 1 + random() % 4;
  const auto event = static_cast<Event>(random() % 6);
  const bool during_start = random() % 4 == 0;
  const std::chrono::milliseconds delay(random() % (during_start ? 1500 : 100));
  const auto victim_choice = random();
  const auto flags = fmt::format("--nproc {} --timeout 5 --checkpoint-every {} {} {}", ranks,
                                 1 + random() % 7, victim_choice % 5 < 3 ? "--shard-optimizer" : "",
                                 victim_choice % 3 == 0 ? "--checkpoint-in-background" : "");
  CAPTURE(flags, event, during_start, delay.count());

  const auto saved_before = training.saved();
  Process job(training.command(flags), {.time_limit = 120s});
  // A process that freezes before the ranks have met is waited for until start_timeout, which is minutes.
  const bool under_way = !during_start || event == Event::freeze;
  if (under_way && !training.saves_after(saved_before, job)) FAIL(job.output());
  std::this_thread::sleep_for(delay);

  auto processes = support::children_of(job);
  if (event != Event::freeze || processes.empty()) processes.push_back(job.id());
  const auto victim = processes[victim_choice / 3 % processes.size()];
  const auto saved_at_event = training.saved();
  constexpr std::array signals{SIGKILL, SIGTERM, SIGINT, SIGUSR1, SIGSTOP, SIGSTOP};
  ::kill(victim, signals[static_cast<std::size_t>(event)]);
  // Nobody would notice that a lone process is frozen.
  const bool wakes = event == Event::pause || (event == Event::freeze && ranks == 1);
  if (wakes) {
    std::this_thread::sleep_for(500ms);
    ::kill(victim, SIGCONT);
    if (!training.saves_after(training.saved(), job)) FAIL(job.output());
    ::kill(job.id(), SIGTERM);
  }

  const auto outcome = job.wait();
  INFO(outcome.output);
  CHECK(support::all_end(processes));
  CHECK(outcome.status != 0);
  if (wakes || (under_way && event != Event::kill && event != Event::freeze)) CHECK(outcome.status == 75);
  CHECK(training.saved() >= saved_at_event);
  if (under_way && saved_before > 0)
    CHECK_THAT(outcome.output, Says({fmt::format("resumed after step {}\n", saved_before)}));
}

void survive_chaos(int events, std::uint64_t seed) {
  const Training training;
  std::mt19937_64 random(seed);
  for (int event = 0; event < events; ++event) {
    CAPTURE(seed, event);
    disturb(training, random);
  }
  support::run_ok(training.command(fmt::format("--nproc 2 --stop-after {}", training.saved() + 5)));
  CHECK(training.matches_unbroken_run());
}

TEST_CASE("a few random kills, stops and signals cause no hang, lose no checkpoint and change no byte",
          "[cluster]") {
  survive_chaos(6, 1);
}

// Catch2 prints its seed, and --rng-seed repeats it.
TEST_CASE("200 random kills, stops and signals cause no hang, lose no checkpoint and change no byte",
          "[.][chaos]") {
  survive_chaos(200, Catch::getSeed());
}

}  // namespace cluster_test
