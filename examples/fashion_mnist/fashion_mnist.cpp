// A small convolutional network with BatchNorm, dropout and augmentation, on Fashion-MNIST.
#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include <torch/torch.h>

#include "images.hpp"

namespace {

namespace nn = torch::nn;

nn::Sequential make_network() {
  nn::Sequential layers;
  const auto add_convolution = [&](std::int64_t in, std::int64_t out, bool halve) {
    layers->push_back(nn::Conv2d(nn::Conv2dOptions(in, out, 3).padding(1).bias(false)));
    if (halve) layers->push_back(nn::MaxPool2d(2));
    layers->push_back(nn::BatchNorm2d(out));
    layers->push_back(nn::ReLU());
  };
  add_convolution(1, 32, true);
  add_convolution(32, 64, true);
  add_convolution(64, 64, false);
  layers->push_back(nn::Flatten());
  layers->push_back(nn::Dropout(0.25));
  layers->push_back(nn::Linear(64 * 7 * 7, class_count));
  return layers;
}

/// Channels come last in memory, where convolution and pooling are fastest.
torch::Tensor to_input(const torch::Tensor& images) {
  return (images.to(torch::kFloat).unsqueeze(3) / 255).permute({0, 3, 1, 2});
}

void train(const lockstep::Group& group, const lockstep::Flags& flags, double lr) {
  const AugmentedImages training(read_part(flags.data, "train"));
  const lockstep::InMemory test(read_part(flags.data, "t10k"));

  lockstep::Run run(group, flags.run);
  auto network = make_network();
  network->to(group.device());
  const auto adamw = torch::optim::AdamWOptions(lr).weight_decay(0.05);
  lockstep::FusedAdamW optimizer(lockstep::weight_decay_groups(network->parameters(), adamw));
  run.attach("network", network, optimizer, lockstep::cosine({.warmup = lockstep::fraction(0.1)}));

  for (auto& step : run.steps(training)) {
    for (auto& [images, labels] : step) {
      step.backward_mean(nn::functional::cross_entropy(network->forward(to_input(images)), labels),
                         labels.size(0));
    }
    step.update();
  }
  if (run.ending() != lockstep::Ending::finished) return;
  if (group.is_main() && !flags.export_file.empty()) lockstep::export_weights(*network, flags.export_file);

  auto evaluation = run.evaluate(test);
  for (auto& [images, labels] : evaluation) {
    evaluation.add_sum("correct", (network->forward(to_input(images)).argmax(1) == labels).sum());
  }
  const double correct = evaluation.finish().metrics["correct"];
  run.print("{:.0f} of {} test images correct ({:.2f}%)", correct, test.size(),
            100 * correct / static_cast<double>(test.size()));
}

}  // namespace

int main(int argc, char** argv) {
  lockstep::Flags flags{.run = {.seed = 42, .batch = 128, .micro_batch = 64, .length = lockstep::epochs(15)},
                        .data = "/usr/share/datasets/fashion-mnist"};
  double lr = 3e-3;
  CLI::App app(
      "Trains a small network on Fashion-MNIST: Debian's dataset-fashion-mnist, or the IDX files in --data.");
  lockstep::add_flags(app, flags);
  app.add_option("--lr", lr, "Peak learning rate")->check(CLI::Range(0.0, 1e6))->capture_default_str();
  lockstep::read_numbers_in_decimal(app);
  CLI11_PARSE(app, argc, argv);

  return lockstep::launch(argc, argv, flags.launch, [&](lockstep::Group& group) { train(group, flags, lr); });
}
