#pragma once

#include <torch/optim/optimizer.h>
#include <torch/optim/schedulers/lr_scheduler.h>

namespace lockstep::detail {

/// LibTorch's schedulers have no way to save or load their counter.
struct TorchStepCount : torch::optim::LRScheduler {
  static unsigned& of(torch::optim::LRScheduler& scheduler) {
    return scheduler.*&TorchStepCount::step_count_;
  }
};

void set_momentum(torch::optim::OptimizerOptions& options, double momentum);

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/step/torch_optim_inl.hpp>
#endif
