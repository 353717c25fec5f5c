#include <lockstep/report/reporter.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/fit_micro_batch.hpp>
#include <lockstep/train/fused_adamw.hpp>
#include <lockstep/train/unscale_gradients.hpp>

#include "support/files.hpp"

namespace api_loop {
using namespace lockstep;

TEST_CASE("api: a loop of one's own in fp16, with the fused optimizer", "[api]") {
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

TEST_CASE("api: options and state of precision and the optimizer", "[api]") {
  LossScaler scaler(LossScalerOptions{
      .initial_scale = 8, .growth_factor = 2, .backoff_factor = 0.5, .growth_interval = 100, .min_scale = 1});
  scaler.restore(LossScaler::State{.version = 1, .scale = 4, .good_steps = 7});
  CHECK(scaler.state().scale == 4);

  const Autocast cached(torch::kCPU, Precision::bf16, WeightCache::on);
  const Autocast exact(torch::kCPU, Precision::fp32, WeightCache::off);
  CHECK(to_string(Precision::bf16) == "bf16");

  FusedAdamW optimizer(torch::nn::Linear(1, 1)->parameters(), 3e-4);
  optimizer.add_param_group(torch::nn::Linear(1, 1)->parameters());
  CHECK(optimizer.param_groups().size() == 2);
}

TEST_CASE("api: fitting a micro-batch into memory", "[api]") {
  const auto group = Group::single();
  torch::nn::Linear model(4, 1);

  const auto micro_batch = fit_micro_batch(group, 64, [&](std::int64_t size) {
    model->zero_grad();
    model(torch::zeros({size, 4}, group.device())).sum().backward();
  });
  model->zero_grad();
  CHECK(micro_batch == 64);
}

TEST_CASE("api: reporting a loop of one's own", "[api]") {
  const support::TempDir out;
  const std::int64_t steps_done = 0, total_steps = 3;

  const ReportOptions options{.progress = true, .log = out / "log.jsonl", .tensorboard = out / "events"};
  Reporter reporter(options, steps_done, total_steps);
  for (auto step = steps_done + 1; step <= total_steps; ++step) {
    reporter.write(StepRecord{.step = step,
                              .samples = 64 * step,
                              .tokens = 4096 * step,
                              .global_batch = 64,
                              .epoch = 0,
                              .lr = 3e-4,
                              .loss = 2.5,
                              .metrics = {{"accuracy", 0.75}}});
  }
  reporter.flush();  // Before each checkpoint.
  reporter.print("a line above the bar");
  reporter.finish(TimeSpent{.data = 0.1, .compute = 2, .communication = 0.3, .checkpoint = 0.2});
  CHECK(support::read_file(options.log).starts_with(R"({"step":1,)"));
}

}  // namespace api_loop
