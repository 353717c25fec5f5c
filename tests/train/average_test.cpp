#include <lockstep/train/average.hpp>

#include "support/toy.hpp"

namespace average_test {
using namespace lockstep;
using namespace support;

TEST_CASE("an average of weights follows BatchNorm's statistics too", "[train]") {
  torch::nn::BatchNorm1d model(2), average(2);
  for (const auto& each : {model, average}) each.ptr()->register_buffer("mask", torch::full({1}, -INFINITY));
  for (int step = 0; step < 200; ++step) {
    model(100 + torch::randn({64, 2}));
    average_weights(average, model, 0.1);
  }
  average->eval();
  CHECK(average(torch::full({1, 2}, 100.0)).abs().max().item<double>() < 0.2);
  CHECK(average->num_batches_tracked.item<int>() == 200);
  CHECK(average->named_buffers()["mask"].item<double>() == -INFINITY);
  CHECK_THROWS_MATCHES(average_weights(average, torch::nn::Linear(1, 1), 0.1), OptionError,
                       Says({"build both alike"}));
  average->to(at::kBFloat16);
  CHECK_THROWS_MATCHES(average_weights(average, model, 0.1), OptionError, Says({"BFloat16", "fp32"}));
}

}  // namespace average_test
