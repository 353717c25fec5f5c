// Where the tutorial ends: examples/minimal as a job with flags, an evaluation, checkpoints and an export.
#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include <torch/torch.h>

namespace {

auto sums(std::int64_t count) {
  const auto inputs = torch::randn({count, 8});
  return lockstep::InMemory(std::pair(inputs, inputs.sum(1, true)));
}

void train(const lockstep::Group& group, const lockstep::Flags& flags, double lr) {
  lockstep::Run run(group, flags.run);
  const auto training = sums(4096);
  const auto validation = sums(500);

  torch::nn::Sequential model(torch::nn::Linear(8, 32), torch::nn::GELU(), torch::nn::Linear(32, 1));
  model->to(group.device());
  lockstep::FusedAdamW optimizer(model->parameters(), lr);
  run.attach("model", model, optimizer, lockstep::cosine({.warmup = lockstep::updates(20)}));

  for (auto& step : run.steps(training)) {
    for (auto& [x, y] : step) step.backward_mean(torch::mse_loss(model->forward(x), y), x.size(0));
    step.update();

    if (!step.ends_epoch()) continue;
    auto evaluation = run.evaluate(validation);
    for (auto& [x, y] : evaluation)
      evaluation.add_mean("loss", torch::mse_loss(model->forward(x), y), x.size(0));
    run.print("epoch {}: validation loss {:.5f}", step.epoch() + 1, evaluation.finish().metrics["loss"]);
  }

  if (run.ending() != lockstep::Ending::finished) return;
  run.print("weights {:016x}", lockstep::weights_digest(model));
  if (group.is_main() && !flags.export_file.empty()) lockstep::export_weights(model, flags.export_file);
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::Flags flags{.run = {.seed = 42,
                                .batch = 64,
                                .micro_batch = 8,
                                .length = lockstep::epochs(4),
                                .full_determinism = true}};
  double lr = 1e-2;
  CLI::App app("Learns to add up eight numbers.");
  lockstep::add_flags(app, flags);
  app.remove_option(app.get_option("--data"));
  app.add_option("--lr", lr, "The peak learning rate");
  lockstep::read_numbers_in_decimal(app);
  CLI11_PARSE(app, argc, argv);
  return lockstep::launch(argc, argv, flags.launch, [&](lockstep::Group& group) { train(group, flags, lr); });
}
