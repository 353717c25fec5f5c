#pragma once

#include <torch/optim/schedulers/lr_scheduler.h>

namespace lockstep::detail {

/// LibTorch's schedulers have no way to save or load their counter.
struct TorchStepCount : torch::optim::LRScheduler {
  static unsigned& of(torch::optim::LRScheduler& scheduler) {
    return scheduler.*&TorchStepCount::step_count_;
  }
};

}  // namespace lockstep::detail
