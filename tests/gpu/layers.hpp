#pragma once

#include "support/training.hpp"

namespace support {

/// A run of some layers with buffers, in buckets so small that there are many.
struct Layers {
  Layers(const lockstep::Group& group, lockstep::RunOptions options, int depth = 3)
      : run(group, quiet(std::move(options))), model(make_model(depth, group.device())) {
    run.attach("model", model, optimizer, lockstep::constant(), {.max_grad_norm = 1.0});
  }

  static lockstep::RunOptions options(const Json& job) {
    return {.batch = 2 * job.value("micro_batches", 4),
            .micro_batch = 2,
            .length = lockstep::steps(4),
            .full_determinism = job.value("exact", false),
            .reduction = {.bucket_bytes = job.value("bucket_bytes", 512)}};
  }

  static torch::nn::Sequential make_model(int depth, c10::Device device) {
    torch::nn::Sequential layers(torch::nn::Linear(1, 8));
    for (int layer = 0; layer < depth; ++layer) {
      layers->push_back(torch::nn::BatchNorm1d(8));
      layers->push_back(torch::nn::Linear(8, 8));
    }
    layers->to(device);
    return layers;
  }

  at::Tensor loss(const at::Tensor& ids) { return model->forward(ids.unsqueeze(1)).square().mean(); }

  void pass(lockstep::Step<at::Tensor>& step) {
    for (auto& ids : step) step.backward_mean(loss(ids), ids.size(0));
  }

  lockstep::Run run;
  torch::nn::Sequential model;
  lockstep::FusedAdamW optimizer{model->parameters(), 1e-2};
};

}  // namespace support
