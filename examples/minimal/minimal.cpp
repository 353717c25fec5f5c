// The whole loop: a small network learns to add up its inputs, on two processes.
#include <lockstep/lockstep.hpp>

#include <torch/torch.h>

int main(int argc, char** argv) {
  return lockstep::launch(argc, argv, {.nproc = 2}, [](lockstep::Group& group) {
    lockstep::Run run(group, {.seed = 42,
                              .batch = lockstep::BatchSchedule::parse("0:16 1024:64"),
                              .micro_batch = 8,
                              .length = lockstep::steps(300),
                              .full_determinism = true});
    const auto inputs = torch::randn({4096, 8});  // after Run, which seeds
    lockstep::InMemory dataset(std::pair(inputs, inputs.sum(1, true)));

    torch::nn::Sequential model(torch::nn::Linear(8, 32), torch::nn::GELU(), torch::nn::Linear(32, 1));
    model->to(group.device());
    lockstep::FusedAdamW optimizer(model->parameters(), 1e-2);
    run.attach("model", model, optimizer, lockstep::cosine({.warmup = lockstep::updates(20)}));

    for (auto& step : run.steps(dataset)) {
      for (auto& [x, y] : step) {  // this rank's micro-batches, on its device
        step.backward_mean(torch::mse_loss(model->forward(x), y), x.size(0));
      }
      step.update();  // reduce, optimizer, schedule: the same on every rank
    }
    run.print("weights {:016x}", lockstep::weights_digest(model));
  });
}
