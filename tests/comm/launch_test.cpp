#include <lockstep/comm/launch.hpp>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace launch_test {

int train(int argc, char** argv) {
  return lockstep::launch(argc, argv, {.nproc = 3}, [&](lockstep::Group& group) {
    const auto rows = torch::ones({group.rank() + 1, 4}, group.device());
    const at::Tensor all_rows = group.all_gather(rows);
    const double slowest = group.all_reduce(0.25 * group.rank(), lockstep::Reduce::max);
    const std::string name = group.broadcast(std::string("first try"));
    group.print("{}: {} rows, {} s", name, all_rows.size(0), slowest);
  });
}

const support::MainProgram three_ranks("three_ranks", [](int argc, char** argv, const support::Json&) {
  return train(argc, argv);
});

TEST_CASE("launch starts the ranks, whose collectives meet", "[comm]") {
  CHECK_THAT(support::run_ok(three_ranks.command(), {.environment = {{"CUDA_VISIBLE_DEVICES", ""}}}),
             support::Says({"first try: 6 rows, 0.5 s"}));
}

TEST_CASE("launch runs a body and returns its status", "[comm]") {
  using namespace std::chrono_literals;
  const lockstep::LaunchOptions options{.nproc = 1,
                                        .device = lockstep::DeviceChoice::cpu,
                                        .backend = lockstep::Backend::gloo,
                                        .timeout = 30min,
                                        .start_timeout = 10min,
                                        .network_interface = "lo",
                                        .forwarded_signals = {SIGTERM, SIGUSR2},
                                        .keep_freed_memory = false};
  CHECK(lockstep::launch(0, nullptr, options,
                         [](lockstep::Group&) { return lockstep::interrupted_status; }) == 75);
  CHECK(lockstep::LaunchOptions{}.device == lockstep::DeviceChoice::automatic);
  CHECK(lockstep::LaunchOptions{}.backend == lockstep::Backend::automatic);
  const auto status_with = [](lockstep::DeviceChoice device, lockstep::Backend backend) {
    return lockstep::launch(0, nullptr, {.device = device, .backend = backend}, [](lockstep::Group&) {});
  };
  CHECK(status_with(lockstep::DeviceChoice::cpu, lockstep::Backend::nccl) == 1);
  CHECK(status_with(lockstep::DeviceChoice::cuda, lockstep::Backend::gloo) ==
        (torch::cuda::is_available() ? 0 : 1));
}

}  // namespace launch_test
