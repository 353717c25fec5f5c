#include "support/training.hpp"

namespace crossed_features_test {
using namespace lockstep;
using namespace support;

/// Two models, one in 16 bits with master weights and one recomputed, on parts or on a mixture.
const RankProgram training("crossed features", [](Group& group, const Json& arguments) {
  const bool on_parts = arguments["parts"];
  RunOptions options{.batch = 14,
                     .micro_batch = 2,
                     .length = steps(6),
                     .precision = on_parts ? Precision::bf16 : Precision::fp16,
                     .full_determinism = true,
                     .checkpoints = {.directory = arguments.value("directory", "")},
                     .stop = {.after_steps = arguments.value("stop", 6)},
                     .max_ranks = 4,
                     .shard_optimizer = group.size() > 2,
                     .pass_over = {{3, 3}},
                     .fingerprints = arguments["file"].get<std::string>()};
  if (!on_parts) options.loader.sampling = Mixture({{"few", 5, 1}, {"many", 45, 2}});
  Run run(group, quiet(options));
  torch::nn::Sequential narrow(torch::nn::Linear(1, 40), torch::nn::Linear(40, 1));
  torch::nn::Sequential recomputed(torch::nn::Linear(1, 8), torch::nn::BatchNorm1d(8),
                                   torch::nn::Dropout(0.2), torch::nn::Linear(8, 1));
  narrow->to(group.device(), on_parts ? at::kBFloat16 : at::kHalf);
  recomputed->to(group.device());
  FusedAdamW first_optimizer(narrow->parameters(), 0.01), second_optimizer(recomputed->parameters(), 0.01);
  const LossScalerOptions scaler{.initial_scale = 256};
  const auto first = run.attach("narrow", narrow, first_optimizer, constant(),
                                {.loss_scaler = scaler, .master_weights = true});
  const auto second = run.attach("recomputed", recomputed, second_optimizer, constant(),
                                 {.max_grad_norm = 1.0, .loss_scaler = scaler});

  const auto train = [&](auto& step, const auto& input_of) {
    for (auto& item : step)
      step.backward_mean(first, narrow->forward(input_of(item)).to(at::kFloat).square().mean(), 2);
    step.update(first);
    for (auto& item : step) {
      const auto output =
          recompute(recomputed, [&](const at::Tensor& x) { return recomputed->forward(x); }, input_of(item));
      step.backward_mean(second, output.to(at::kFloat).square().mean(), 2);
    }
    step.update(second);
  };
  if (on_parts) {
    const auto parts = run.add_parts(
        "walks", 7, [&](std::int64_t /*index*/) { return torch::randn({2, 1}, group.device()); });
    for (auto& step : run.steps(parts))
      train(step, [](at::Tensor& walk) { return walk.add_(torch::randn_like(walk) / 4).clone(); });
    for (std::int64_t index = parts.first(); index < parts.first() + parts.size(); ++index) {
      if (parts.rank_of(index) != group.rank())
        throw std::runtime_error("a part is on another rank than it should be");
    }
  } else {
    for (auto& step : run.steps(numbers(50)))
      train(step, [](const at::Tensor& ids) { return ids.sin().unsqueeze(1); });
  }
  return Json{first.applied().updates, second.applied().updates};
});

TEST_CASE("the options for memory, data and state work together, with the same bits on any layout",
          "[run][device][slow][extra]") {
  const bool on_parts = GENERATE(true, false);
  CAPTURE(on_parts);
  const TempDir folder;
  CHECK(training.run(1, {{"parts", on_parts}, {"file", folder / "alone"}})[0] == Json{5, 5});
  training.run(3,
               {{"parts", on_parts}, {"file", folder / "job"}, {"directory", folder / "run"}, {"stop", 4}});
  training.run(2, {{"parts", on_parts}, {"file", folder / "job"}, {"directory", folder / "run"}});
  const auto [equal_steps, difference] = diff_runs(folder / "alone", folder / "job");
  CHECK(difference.value_or(RunDifference()).text.empty());
  CHECK(equal_steps == 5);
}

}  // namespace crossed_features_test
