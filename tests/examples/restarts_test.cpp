// One job of the gpt example, with no checkpoint interval, whose ranks are killed again and again.
#include <catch2/catch_get_random_seed.hpp>
#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <csignal>
#include <random>

#include "examples/long_training.hpp"

namespace restarts_test {
using namespace std::chrono_literals;
using namespace support;

constexpr std::size_t ranks = 3;

/// In the order in which they were started, which is that of their ranks.
std::vector<pid_t> ranks_of(const Process& job) {
  auto ids = children_of(job);
  std::ranges::sort(ids);
  return ids;
}

bool is_being_saved(const Training& training) {
  return std::ranges::any_of(std::filesystem::directory_iterator(training.folder() / "out"),
                             [](const auto& entry) {
                               return entry.path().filename().string().starts_with(".lockstep-partial-step");
                             });
}

enum class Blow { one, two_at_once, and_the_rescuer, and_at_the_restart };

/// Returns the steps that were logged when the first rank died.
std::int64_t strike(Blow blow, const Training& training, Process& job, std::mt19937_64& random) {
  auto living = ranks_of(job);
  const auto all = living;
  const auto kill = [&](std::size_t index) {
    ::kill(living.at(index), SIGKILL);
    living.erase(living.begin() + static_cast<std::ptrdiff_t>(index));
  };
  kill(random() % ranks);
  if (blow == Blow::two_at_once) kill(random() % living.size());
  if (blow == Blow::and_the_rescuer) {
    while (!is_being_saved(training) && parent_of(living[0]) != 0) std::this_thread::yield();
    if (parent_of(living[0]) == job.id()) kill(0);
  }
  REQUIRE(all_end(all, 30s));
  const auto logged = training.logged();
  if (blow == Blow::and_at_the_restart) {
    REQUIRE(job.wait_until([&] { return (living = ranks_of(job)).size() == ranks; }));
    std::this_thread::sleep_for(std::chrono::milliseconds(random() % 200));
    kill(random() % ranks);
  }
  return logged;
}

void survive_kills(bool under_torchrun, int blows, std::uint64_t seed) {
  const Training training;
  const auto restarts = std::to_string(2 * blows);
  Process job(under_torchrun ? torchrun(free_port(), "--nproc-per-node 3 --max-restarts " + restarts) +
                                   training.command(training.logging())
                             : training.command(training.logging() + "--nproc 3 --restarts " + restarts),
              {.time_limit = 60s + blows * 15s});
  std::mt19937_64 random(seed);
  int redone = 0;
  for (int number = 0; number < blows; ++number) {
    // The first four are one of each kind.
    const auto draw = number < 4 ? number : random() % 8;
    const auto blow = draw < 4 ? static_cast<Blow>(draw) : Blow::one;
    CAPTURE(under_torchrun, seed, number, blow);
    if (!training.logs(4, job)) FAIL(job.output());
    std::this_thread::sleep_for(std::chrono::microseconds(random() % 100'000));
    const auto logged = strike(blow, training, job, random);
    if (training.saved() < logged - 1)
      FAIL("step " << logged << " was done, and " << training.saved() << " saved:\n" << job.output());
    redone += training.saved() < logged ? 1 : 0;
  }
  REQUIRE(training.logs(4, job));
  ::kill(job.id(), SIGTERM);
  job.wait();
  CHECK(training.matches_unbroken_run());
  fmt::print("{} blows in {} steps, of which {} were done twice\n", blows, training.saved(), redone);
}

TEST_CASE("a few kills each lose at most one step, under nproc and torchrun, and change no byte",
          "[cluster]") {
  survive_kills(GENERATE(false, true), 4, 1);
}

// Catch2 prints its seed, and --rng-seed repeats it.
TEST_CASE("200 kills each lose at most one step, under nproc and torchrun, and change no byte",
          "[.][chaos]") {
  survive_kills(GENERATE(false, true), 200, Catch::getSeed());
}

}  // namespace restarts_test
