#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>

#include <fmt/ranges.h>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace determinism_test {
using namespace lockstep;
using support::Says;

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

}  // namespace determinism_test
