// The simulator must catch what is planted for it, and let the mended program pass.
#include <lockstep/comm/detail/collectives.hpp>

#include "gpu/simulator/simulator.hpp"
#include "gpu/streams.hpp"
#include "support/training.hpp"

namespace simulator_test {
using namespace lockstep;
using namespace support;

const MainProgram planted("planted fault", [](int, char**, const Json& job) {
  const bool mended = job["mended"];
  auto values = torch::ones({8}, device());
  const auto side = side_stream(device());
  if (job["fault"] == "host read") {
    const auto readable = mended ? values.cpu() : values;
    return *readable.const_data_ptr<float>() == 1 ? 0 : 1;
  }
  if (mended || job["fault"] != "read before write") order(current_stream(device()), side);
  {
    const c10::StreamGuard on_side(side);
    values.narrow(0, 0, 4).sum();
  }
  values.narrow(0, 4, 4).zero_();
  if (job["fault"] == "write before read") {
    if (mended) order(side, current_stream(device()));
    values.zero_();
  }
  if (mended || job["fault"] != "early free") values.record_stream(side);
  return 0;
});

TEST_CASE("the simulator catches a planted race or host read", "[gpu][simulator]") {
  const auto [fault, message] = GENERATE(table<std::string, std::string>(
      {{"host read", "the host has touched device memory"},
       {"read before write", "sum on stream 1 does not wait for fill_ on stream 0"},
       {"write before read", "zero_ on stream 0 does not wait for sum on stream 1"},
       {"early free", "freed while sum on stream 1 may be using it"}}));
  const auto outcome = run(planted.command({{"fault", fault}, {"mended", false}}));
  CHECK(outcome.status == simulator::fault_status);
  CHECK_THAT(outcome.output, Says({message}));
  CHECK(run_ok(planted.command({{"fault", fault}, {"mended", true}})).empty());
}

const RankProgram two_channels("two communicators", [](Group& group, const Json& job) {
  std::array channels{lockstep::detail::state_of(group).device_channel,
                      lockstep::detail::state_of(group).step_channel};
  if (job["fault"] == "order" && group.is_main()) std::swap(channels[0], channels[1]);
  const auto first = torch::ones({1}, group.device()), second = first.clone();
  std::array pending{channels[0]->all_reduce(first), channels[1]->all_reduce(second)};
  pending[0].wait();
  if (job["fault"] != "no wait") pending[1].wait();
  return Json((first + second).item<double>());
});

TEST_CASE("the simulator catches a misordered collective, and one that is not waited for",
          "[gpu][simulator]") {
  const TempDir results;
  const auto output_with = [&](const char* fault) {
    const auto outcome = run(two_channels.command(2, {{"fault", fault}}, results.path()));
    CHECK(outcome.status != 0);
    return outcome.output;
  };
  CHECK_THAT(output_with("order"), Says({"misordered collectives"}));
  CHECK_THAT(output_with("no wait"), Says({"add on stream 0 does not wait for all_reduce"}));
  CHECK(agreed(two_channels.run(2, {{"fault", "none"}})) == 4);
}

TEST_CASE("the simulator refuses mixed devices, and counts launches and waits", "[gpu][simulator]") {
  const auto values = torch::ones({8}, device());
  CHECK_THROWS_MATCHES(values + torch::ones({8}), c10::Error, Says({"same device"}));
  CHECK_THROWS_MATCHES(values + torch::ones({8}, "cuda:1"), c10::Error, Says({"same device"}));
  const auto before = simulator::counts();
  const auto total = values.view({2, 4}).sum();
  CHECK(simulator::counts().launches == before.launches + 1);
  CHECK(simulator::counts().host_waits == before.host_waits);
  CHECK(total.item<double>() == 8);
  CHECK(simulator::counts().host_waits == before.host_waits + 1);
}

}  // namespace simulator_test
