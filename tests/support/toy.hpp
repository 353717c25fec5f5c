#pragma once

#include "support/faults.hpp"
#include "support/training.hpp"

namespace support {

/// A run around one weight, whose loss is the weight times `factor`.
struct Toy {
  explicit Toy(const lockstep::Group& group, const lockstep::RunOptions& options,
               const lockstep::LrSchedule& schedule = lockstep::constant(),
               const lockstep::UpdateOptions& update = {})
      : run(group, quiet(options)),
        model(group.device()),
        optimizer(model.parameters(), 1.0),
        trainee(run.attach("toy", model, optimizer, schedule, update)) {}

  void backward(auto& step, double factor = 1) {
    for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * factor, 1);
  }
  lockstep::UpdateResult train(auto& step, double factor = 1) {
    backward(step, factor);
    return step.update();
  }

  lockstep::Run run;
  OneWeight model;
  torch::optim::SGD optimizer;
  lockstep::Trainee trainee;
};

}  // namespace support
