#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>

#include <fmt/ranges.h>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace seed_test {
using namespace lockstep;
using support::Says;

torch::Tensor draw() { return torch::cat({torch::randn(3), torch::rand(5, support::device()).cpu()}); }

TEST_CASE("set_seed is manual_seed for small seeds, and all 64 bits count", "[random][device]") {
  torch::manual_seed(7);
  const auto seven = draw();
  set_seed(7);
  CHECK(draw().equal(seven));
  for (const int bit : {32, 47, 63}) {
    set_seed(7 + (1ULL << bit));
    const auto high = draw();
    CHECK(!high.slice(0, 0, 3).equal(seven.slice(0, 0, 3)));
    set_seed(7 + (1ULL << bit));
    CHECK(draw().equal(high));
  }
}

TEST_CASE("a sample's generator depends on its seed and position alone", "[random]") {
  const auto before = generator_state();
  const auto number = [](std::uint64_t seed, std::int64_t position) {
    return torch::randint(std::int64_t{1} << 62, {1}, seed_worker(seed, position), torch::kLong)
        .item<std::int64_t>();
  };
  CHECK(number(1, 0) == number(1, 0));
  CHECK(std::set{number(1, 0), number(0, 1), number(1 + (1ULL << 63), 0), number(1, std::int64_t{1} << 32)}
            .size() == 4);
  CHECK(generator_state() == before);
  const auto many = torch::rand({100'000}, seed_worker(0, 0));
  CHECK(std::abs(many.mean().item<double>() - 0.5) < 0.005);
}

TEST_CASE("re-keying forgets everything that was drawn before", "[random][device]") {
  lockstep::detail::rekey_default_generators(5, support::device());
  const auto first = draw();  // An odd number of normals leaves one cached.
  lockstep::detail::rekey_default_generators(5, support::device());
  CHECK(draw().equal(first));
  lockstep::detail::rekey_default_generators(5 + (1ULL << 40), support::device());
  CHECK(!draw().equal(first));
}

TEST_CASE("generator state is saved and restored", "[random][device]") {
  set_seed(~0ULL);
  const auto unused = generator_state(support::device());
  const auto first = draw();
  auto used = generator_state(support::device());
  const auto second = draw();
  restore_generator_state(unused);
  CHECK(draw().equal(first));
  set_seed(1);
  restore_generator_state(used);
  CHECK(draw().equal(second));
  used.cpu.pop_back();
  CHECK_THROWS_MATCHES(restore_generator_state(used), OptionError, Says({"hexadecimal"}));
}

// The switches are process-wide, so they get a process of their own.
const support::MainProgram switches("determinism_switches", [](int, char**, const support::Json&) {
  ::unsetenv("CUDA_LAUNCH_BLOCKING");
  const auto variable = [](const char* name) {
    return std::getenv(name) != nullptr ? std::getenv(name) : "unset";
  };
  auto& context = at::globalContext();
  context.setBenchmarkCuDNN(true);
  const auto late = enable_full_determinism({.threads = 2, .warn_only = true, .seed = 11});
  fmt::print("on={} warn={} threads={} seed={} late={} blocking={}\n",
             context.deterministicAlgorithms() && context.deterministicCuDNN() &&
                 context.deterministicMkldnn() && !context.benchmarkCuDNN(),
             context.deterministicAlgorithmsWarnOnly(), at::get_num_threads(),
             at::detail::getDefaultCPUGenerator().current_seed(), late.size(),
             variable("CUDA_LAUNCH_BLOCKING"));
  torch::ones({1}, support::device());
  fmt::print("on a started device, late={}\n", enable_full_determinism().size());
  const auto too_late = enable_full_determinism({.cuda_launch_blocking = true});
  fmt::print("blocking={} too late: [{}]\n", variable("CUDA_LAUNCH_BLOCKING"), fmt::join(too_late, " "));
  return 0;
});

TEST_CASE("full determinism sets every switch, and names those that come too late", "[random][device]") {
  const auto output = support::run_ok(switches.command());
  CHECK_THAT(output,
             Says({"on=true warn=true threads=2 seed=11 late=0 blocking=unset", "on a started device, late=0",
                   support::device().is_cpu() ? "blocking=1 too late: []"
                                              : "blocking=1 too late: [CUDA_LAUNCH_BLOCKING=1]"}));
  CHECK_THROWS_MATCHES(enable_full_determinism({.threads = 0}), OptionError, Says({"threads is 0"}));
}

}  // namespace seed_test
