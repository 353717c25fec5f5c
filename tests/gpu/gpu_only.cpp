// What needs a real GPU.
#include "support/torch_and_catch.hpp"

#include <c10/cuda/CUDAFunctions.h>

#include "support/training.hpp"

namespace gpu_only {
using namespace lockstep;
using namespace support;

/// LibTorch can warn of each operation that makes the host wait for the device.
class WaitCounter : public c10::WarningHandler {
 public:
  WaitCounter() { c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_WARN); }
  ~WaitCounter() override {
    c10::cuda::warning_state().set_sync_debug_mode(c10::cuda::SyncDebugMode::L_DISABLED);
  }

  void process(const c10::Warning& warning) override {
    if (warning.msg().find("synchronizing") != std::string::npos) ++waits;
  }

  int waits = 0;

 private:
  c10::WarningUtils::WarningHandlerGuard guard_{this};
};

TEST_CASE("a step on a GPU makes the host wait once", "[gpu]") {
  const auto group = Group::single(torch::kCUDA);
  Run run(group, quiet({.batch = 16,
                        .micro_batch = 4,
                        .length = steps(6),
                        .precision = GENERATE(Precision::fp32, Precision::fp16),
                        .full_determinism = GENERATE(false, true),
                        .loader = {.workers = GENERATE(0, 2)}}));
  torch::nn::Sequential model(torch::nn::Linear(1, 8), torch::nn::BatchNorm1d(8), torch::nn::Dropout());
  model->to(group.device());
  FusedAdamW optimizer(model->parameters(), 1e-3);
  run.attach("model", model, optimizer, cosine(), {.max_grad_norm = 1.0});

  for (auto& step : run.steps(numbers(64))) {
    WaitCounter counter;
    for (auto& ids : step) {
      const auto loss = model->forward(ids.unsqueeze(1)).square().mean();
      step.backward_mean(loss, ids.ge(0).sum());
      step.add_mean("root", loss.sqrt(), ids.size(0));
    }
    step.update();
    if (step.number() > 1) CHECK(counter.waits == 1);
  }
}

}  // namespace gpu_only
