// Where the tutorial starts: examples/minimal in plain LibTorch, on one process.
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::manual_seed(42);
  const auto inputs = torch::randn({4096, 8});
  auto dataset = torch::data::datasets::TensorDataset(inputs).map(
      torch::data::transforms::Stack<torch::data::TensorExample>());
  const auto loader = torch::data::make_data_loader(std::move(dataset), 64);

  torch::nn::Sequential model(torch::nn::Linear(8, 32), torch::nn::GELU(), torch::nn::Linear(32, 1));
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);
  torch::optim::StepLR scheduler(optimizer, 100);

  for (int epoch = 0; epoch < 5; ++epoch) {
    for (const auto& batch : *loader) {
      optimizer.zero_grad();
      torch::mse_loss(model->forward(batch.data), batch.data.sum(1, true)).backward();
      optimizer.step();
      scheduler.step();
    }
  }
  std::cout << "loss " << torch::mse_loss(model->forward(inputs), inputs.sum(1, true)).item<double>() << '\n';
}
