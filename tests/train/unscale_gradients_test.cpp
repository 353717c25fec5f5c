#include <lockstep/report/reporter.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/fit_micro_batch.hpp>
#include <lockstep/train/fused_adamw.hpp>
#include <lockstep/train/unscale_gradients.hpp>

#include <ATen/autocast_mode.h>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

namespace unscale_gradients_test {
using namespace lockstep;
using support::Json;
using support::Says;
using Sizes = std::vector<std::int64_t>;

TEST_CASE("loss scaling keeps a gradient that fp16 alone would lose", "[train][device]") {
  const auto group = Group::single(support::device());
  const auto gradient_with = [&](double scale) {
    const auto weight = torch::ones({1, 1}, group.device()).requires_grad_();
    torch::optim::SGD optimizer({weight}, 0.1);
    const LossScaler scaler({.initial_scale = scale});
    const auto loss = [&] {
      const Autocast autocast(group.device(), Precision::fp16);
      return torch::linear(torch::ones_like(weight), weight).to(at::kFloat).sum() * 0x1p-30;
    }();
    (loss * scaler.scale()).backward();
    CHECK_FALSE(unscale_gradients(optimizer, scaler, group));
    return weight.grad().item<double>();
  };
  CHECK(gradient_with(1) == 0);
  CHECK(gradient_with(65536) == 0x1p-30);
}

TEST_CASE("unscaling treats tied, sparse, missing and fp16 gradients rightly", "[train][device]") {
  const auto group = Group::single(support::device());
  const auto ones = [&] { return torch::ones({2, 1}, group.device()).requires_grad_(); };
  const auto tied = ones(), table = ones(), unused = ones();
  torch::optim::SGD first({tied, unused}, 0.1), second({table, tied}, 0.1);
  const LossScaler scaler({.initial_scale = 4});
  const auto look_up_twice = [&](double scale) {
    const auto rows = torch::zeros({2}, torch::dtype(at::kLong).device(group.device()));
    (torch::embedding(table, rows, -1, false, /*sparse=*/true) * scale).sum().backward();
  };
  (tied.sum() * 4).backward();
  look_up_twice(4);
  CHECK_FALSE(unscale_gradients({first, second}, scaler, group));
  CHECK(tied.grad().equal(ones()));
  CHECK(table.grad().to_dense()[0].item<float>() == 2);
  CHECK_FALSE(unused.grad().defined());

  second.zero_grad();
  look_up_twice(3e38);
  CHECK(unscale_gradients(second, scaler, group));

  const auto half = ones().detach().to(at::kHalf).requires_grad_();
  half.sum().backward();
  torch::optim::SGD third({half}, 0.1);
  CHECK_THROWS_MATCHES(unscale_gradients(third, scaler, group), OptionError, Says({"fp16", "fp32"}));
}

TEST_CASE("a loop of one's own in fp16, with the fused optimizer", "[train]") {
  const auto group = Group::single();
  torch::manual_seed(1);
  torch::nn::Linear model(4, 1);
  const auto inputs = torch::randn({16, 4});
  const auto targets = inputs.sum(1, /*keepdim=*/true);

  const auto options = torch::optim::AdamWOptions(0.1).weight_decay(0.01);
  FusedAdamW optimizer(weight_decay_groups(model->parameters(), options));

  LossScaler scaler;
  for (int step = 0; step < 60; ++step) {
    optimizer.zero_grad();
    torch::Tensor loss;
    {
      const Autocast autocast(group.device(), Precision::fp16);
      loss = torch::mse_loss(model(inputs), targets);
    }
    (loss * scaler.scale()).backward();
    const bool overflowed = unscale_gradients(optimizer, scaler, group);
    if (!overflowed) {
      torch::nn::utils::clip_grad_norm_(model->parameters(), 1.0);
      optimizer.step();
    }
    scaler.update(overflowed);
  }
  CHECK(torch::mse_loss(model(inputs), targets).item<double>() < 0.1);
  CHECK(scaler.scale() < 65536);
}

}  // namespace unscale_gradients_test
