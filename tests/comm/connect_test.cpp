#include <csignal>
#include <deque>
#include <thread>

#include "support/training.hpp"

namespace connect_test {
using namespace lockstep;
using namespace support;
using namespace std::chrono_literals;
namespace fs = std::filesystem;

/// A host whose ranks share a folder and nothing else.
struct Host {
  explicit Host(const Json& job)
      : folder(job["folder"].get<std::string>()), rank(job["rank"]), size(job["size"]) {}

  Connection connect(ConnectOptions options = {}) {
    options.device = device_choice();
    const auto broadcast = [&](std::span<char> bytes, int root) {
      const auto path = folder / std::to_string(broadcasts++);
      if (rank == root) {
        write_file(folder / std::to_string(-rank - 1), {bytes.data(), bytes.size()});
        fs::rename(folder / std::to_string(-rank - 1), path);
      }
      while (!fs::exists(path)) std::this_thread::sleep_for(1ms);
      read_file(path).copy(bytes.data(), bytes.size());
    };
    return lockstep::connect(rank, size, broadcast, options);
  }

  fs::path folder;
  int rank, size;
  int broadcasts = 0;
};

std::vector<Outcome> run_host(const MainProgram& program, int size, Json job = Json::object()) {
  const TempDir folder;
  std::deque<Process> ranks;
  for (int rank = 0; rank < size; ++rank) {
    job.update({{"folder", folder.path()}, {"rank", rank}, {"size", size}});
    ranks.emplace_back(program.command(job));
  }
  std::vector<Outcome> outcomes(ranks.size());
  std::ranges::transform(ranks, outcomes.begin(), &Process::wait);
  return outcomes;
}

const MainProgram training("connect: training", [](int, char**, const Json& job) {
  Host host(job);
  at::set_num_threads(2);
  const auto connection = host.connect({.catch_signals = job.value("catch", false)});
  Run run(connection.group(), quiet({.batch = 2, .micro_batch = 1, .length = steps(3)}));
  OneWeight model(connection.group().device());
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  run.attach("model", model, optimizer);
  auto steps = run.steps(numbers(6));
  struct sigaction action{}, on_pipe{};
  while (auto* step = steps.next()) {
    for (auto& x : *step) step->backward_mean(model.weight * x.sum(), 1);
    step->update();
    ::sigaction(SIGTERM, nullptr, &action);
    ::sigaction(SIGPIPE, nullptr, &on_pipe);
  }
  fmt::print("weight {}, own signals {}, threads {}\n", model.weight.item<double>(),
             action.sa_handler == SIG_DFL && (on_pipe.sa_flags & SA_SIGINFO) == 0, at::get_num_threads());
  return 0;
});

TEST_CASE("a host trains on a group from a broadcast function, and keeps its signals and threads",
          "[comm][device]") {
  const auto [size, hands_over] = GENERATE(table<int, bool>({{1, false}, {3, false}, {2, true}}));
  for (const auto& [status, output] : run_host(training, size, {{"catch", hands_over}})) {
    CHECK(status == 0);
    CHECK_THAT(output, Says({fmt::format("weight -6.5, own signals {}, threads 2", !hands_over)}));
  }
}

/// Rank 1 fails. The others stay for longer than a watchdog would let them, and may then all connect again.
const MainProgram failing("connect: failing", [](int, char**, const Json& job) {
  Host host(job);
  try {
    const auto connection = host.connect({.exit_on_failure = job.value("exit", false)});
    connection.group().barrier();
    if (host.rank == 1 && job["kill"]) std::raise(SIGKILL);
    if (host.rank == 1) throw InjectedFailure();
    fmt::print("caught: {}\n", error_of<GroupError>([&] { connection.group().barrier(); }));
    std::this_thread::sleep_for(4s);
  } catch (const InjectedFailure&) {
    fmt::print("threw\n");
  }
  if (!job["kill"]) fmt::print("again: {}\n", host.connect().group().all_reduce(1));
  return 7;
});

TEST_CASE("a failure reaches a host as an exception, and its process stays its own", "[comm][extra]") {
  const auto thrown = run_host(failing, 3, {{"kill", false}});
  for (const auto& outcome : thrown) CHECK(outcome.status == 7);
  CHECK_THAT(thrown[2].output, Says({"caught: rank 1 failed: an exception", "again: 3"}));

  const auto killed = run_host(failing, 2, {{"kill", true}})[0];
  CHECK(killed.status == 7);
  CHECK_THAT(killed.output, Says({"caught: rank 1 has died"}));
  CHECK(run_host(failing, 2, {{"kill", true}, {"exit", true}})[0].status == 1);
}

TEST_CASE("wrong arguments of connect are named", "[comm]") {
  CHECK_THROWS_MATCHES(lockstep::connect(2, 2, {}), OptionError, Says({"rank is 2 and size is 2"}));
  CHECK_THROWS_MATCHES(lockstep::connect(0, 2, {}), OptionError, Says({"broadcast function is empty"}));
  CHECK_THROWS_MATCHES(lockstep::connect(0, 1, {}, {.gpu = 99}), OptionError, Says({"gpu is 99"}));
  CHECK_THROWS_MATCHES(lockstep::connect(0, 1, {}, {.timeout = {}}), OptionError,
                       Says({"connect: timeout is 0"}));
  CHECK_THROWS_MATCHES(lockstep::connect(1, 2, [](std::span<char>, int) {}), GroupError,
                       Says({"broadcast function"}));
}

}  // namespace connect_test
