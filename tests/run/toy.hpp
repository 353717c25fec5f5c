#pragma once

#include "support/faults.hpp"
#include "support/training.hpp"

namespace run_test {
using namespace lockstep;
using namespace support;

/// A run around one weight, whose loss is the weight times `factor`.
struct Toy {
  explicit Toy(const Group& group, const RunOptions& options, const LrSchedule& schedule = constant(),
               const UpdateOptions& update = {})
      : run(group, quiet(options)),
        model(group.device()),
        optimizer(model.parameters(), 1.0),
        trainee(run.attach("toy", model, optimizer, schedule, update)) {}

  void backward(auto& step, double factor = 1) {
    for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * factor, 1);
  }
  UpdateResult train(auto& step, double factor = 1) {
    backward(step, factor);
    return step.update();
  }

  Run run;
  OneWeight model;
  torch::optim::SGD optimizer;
  Trainee trainee;
};

}  // namespace run_test
