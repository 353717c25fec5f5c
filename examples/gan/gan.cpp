// Several models and no dataset: a GAN learns to draw points on a circle. It keeps a moving average of the
// generator, and stops early once that no longer improves. All of it resumes to the same bytes.
#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include <torch/torch.h>

#include <numbers>

namespace {

constexpr std::int64_t noise_size = 8;
constexpr std::int64_t steps_between_scores = 50;
constexpr std::int64_t patience = 6;

struct EarlyStopping {
  double best = std::numeric_limits<double>::infinity();
  std::int64_t scores_since_best = 0;

  void fields(auto&& field) {
    field("best", best);
    field("scores_since_best", scores_since_best);
  }

  bool gives_up_at(double score) {
    scores_since_best = score < best ? 0 : scores_since_best + 1;
    best = std::min(best, score);
    return scores_since_best >= patience;
  }
};

torch::nn::Sequential network(std::int64_t inputs, std::int64_t outputs, torch::Device device) {
  torch::nn::Sequential layers(torch::nn::Linear(inputs, 64), torch::nn::GELU(), torch::nn::Linear(64, 64),
                               torch::nn::GELU(), torch::nn::Linear(64, outputs));
  layers->to(device);
  return layers;
}

// These draw from the default generator, which the run keys by step and micro-batch.
torch::Tensor real_points(std::int64_t count, torch::Device device) {
  const auto angle = 2 * std::numbers::pi * torch::rand({count}, device);
  return torch::stack({angle.cos(), angle.sin()}, 1) + 0.05 * torch::randn({count, 2}, device);
}

torch::Tensor fake_points(torch::nn::Sequential& generator, std::int64_t count, torch::Device device) {
  return generator->forward(torch::randn({count, noise_size}, device));
}

/// How far the points are from the circle, plus how far their centre is from its centre.
double distance_from_circle(const torch::Tensor& points) {
  return ((points.norm(2, 1) - 1).abs().mean() + points.mean(0).norm()).item<double>();
}

void train(const lockstep::Group& group, const lockstep::Flags& flags) {
  lockstep::Run run(group, flags.run);
  const auto device = group.device();
  auto generator = network(noise_size, 2, device);
  auto critic = network(2, 1, device);
  auto average = network(noise_size, 2, device);
  lockstep::average_weights(average, generator, 1);
  EarlyStopping early_stopping;

  const auto adamw = torch::optim::AdamWOptions(2e-3).betas({0.5, 0.99}).weight_decay(0);
  lockstep::FusedAdamW generator_optimizer(generator->parameters(), adamw);
  lockstep::FusedAdamW critic_optimizer(critic->parameters(), adamw);
  const auto critic_trainee = run.attach("critic", critic, critic_optimizer);
  const auto generator_trainee = run.attach("generator", generator, generator_optimizer);
  run.add("average", average);
  run.add("early_stopping", early_stopping);

  for (auto& step : run.steps()) {
    for (auto& positions : step) {
      const auto real = critic->forward(real_points(positions.size, device));
      const auto fake = critic->forward(fake_points(generator, positions.size, device).detach());
      step.backward_mean(critic_trainee, (torch::softplus(-real) + torch::softplus(fake)).mean(),
                         positions.size);
    }
    step.update(critic_trainee);

    for (auto& positions : step) {
      const auto fake = critic->forward(fake_points(generator, positions.size, device));
      step.backward_mean(generator_trainee, torch::softplus(-fake).mean(), positions.size);
    }
    step.update(generator_trainee);
    lockstep::average_weights(average, generator, 0.02);

    // Outside the micro-batches all ranks draw the same numbers, so they all get this score.
    if (step.number() % steps_between_scores == 0) {
      const double score = distance_from_circle(fake_points(average, 1024, device));
      step.log("distance", score);
      if (early_stopping.gives_up_at(score)) run.finish();
    }
  }
  if (run.ending() != lockstep::Ending::finished) return;
  run.print("best distance {:.4f} after {} steps", early_stopping.best, run.progress().steps);
  if (group.is_main() && !flags.export_file.empty()) lockstep::export_weights(average, flags.export_file);
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::Flags flags{
      .run = {.seed = 42, .batch = 128, .micro_batch = 64, .length = lockstep::steps(5000)}};
  CLI::App app("Trains a GAN to draw points on a circle.");
  lockstep::add_flags(app, flags);
  app.remove_option(app.get_option("--data"));
  CLI11_PARSE(app, argc, argv);
  return lockstep::launch(argc, argv, flags.launch, [&](lockstep::Group& group) { train(group, flags); });
}
