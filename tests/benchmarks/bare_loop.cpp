// What compile_times.py compares examples/minimal with: the same model in LibTorch alone, with no loader.
#include <torch/torch.h>

#include <iostream>

int main() {
  torch::manual_seed(42);
  const auto inputs = torch::randn({4096, 8});
  torch::nn::Sequential model(torch::nn::Linear(8, 32), torch::nn::GELU(), torch::nn::Linear(32, 1));
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);

  for (const auto& x : inputs.split(64)) {
    optimizer.zero_grad();
    torch::mse_loss(model->forward(x), x.sum(1, true)).backward();
    optimizer.step();
  }
  std::cout << "loss " << torch::mse_loss(model->forward(inputs), inputs.sum(1, true)).item<double>() << '\n';
}
