#include <lockstep/comm/launch.hpp>

namespace comm_api {

int train(int argc, char** argv) {
  return lockstep::launch(argc, argv, {.nproc = 1}, [&](lockstep::Group& group) {
    const auto rows = torch::ones({group.rank() + 1, 4}, group.device());
    const at::Tensor all_rows = group.all_gather(rows);
    const double slowest = group.all_reduce(0.25, lockstep::Reduce::max);
    const std::string name = group.broadcast(std::string("first try"));
    group.print("{}: {} rows, {} s", name, all_rows.size(0), slowest);
  });
}

TEST_CASE("launch runs a body and returns its status", "[api]") {
  CHECK(train(0, nullptr) == 0);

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

TEST_CASE("a group has its layout, collectives and helpers", "[api]") {
  const auto group = lockstep::Group::single(torch::kCPU);
  CHECK((group.is_main() && group.size() == 1 && group.local_rank() == 0 && group.local_size() == 1));
  CHECK(group.layout().world_size == 1);

  const auto tensor = torch::ones({2});
  group.all_reduce(tensor, lockstep::Reduce::sum);
  group.broadcast(tensor, 0);
  group.barrier();
  group.print(std::string("a line that is made at run time"));
  CHECK(group.all_reduce(3, lockstep::Reduce::min) == 3);
  CHECK(group.all_gather(std::vector<int>{1, 2}).size() == 1);

  const auto load_or_build_cache = [] { return 42; };
  const auto cache = group.main_first(load_or_build_cache);
  group.local_main_first([] {});
  CHECK(cache == 42);
}

}  // namespace comm_api
