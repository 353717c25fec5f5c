#pragma once

#include "support/faults.hpp"
#include "support/training.hpp"

namespace support {

/// A program around "the line": one weight that starts at 1 and has the gradient 1, under SGD at 0.1. Each
/// call of `train` is one start of it, with whatever the members then are.
struct LineProgram {
  lockstep::RunOptions options{.micro_batch = 1, .length = lockstep::steps(10)};
  double lr = 0.1;
  lockstep::LrSchedule schedule = lockstep::constant();
  lockstep::UpdateOptions update{};
  std::function<void(lockstep::Run&, OneWeight&)> before_loop{};
  /// True leaves the loop.
  std::function<bool(lockstep::Run&, OneWeight&, std::int64_t step)> after_update{};

  explicit LineProgram(const std::filesystem::path& directory) { options.checkpoints.directory = directory; }

  /// Returns the weight.
  double train(std::optional<std::int64_t> stop = {},
               const lockstep::Group& group = lockstep::Group::single()) {
    options.stop.after_steps = stop;
    lockstep::Run run(group, quiet(options));
    OneWeight model(group.device());
    torch::optim::SGD optimizer(model.parameters(), lr);
    run.attach("model", model, optimizer, schedule, update);
    if (before_loop) before_loop(run, model);
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * 1, 1);
      step.update();
      if (after_update && after_update(run, model, step.number())) break;
    }
    return model.weight.item<double>();
  }
};

inline Catch::Approx near(double value) { return Catch::Approx(value).margin(1e-5); }

inline std::vector<std::int64_t> saved_steps(const std::filesystem::path& directory) {
  std::vector<std::int64_t> steps;
  for (const auto& checkpoint : lockstep::list_checkpoints(directory)) steps.push_back(checkpoint.step);
  return steps;
}

}  // namespace support
