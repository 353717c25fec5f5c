#pragma once

#include <lockstep/detail/step/control_message.hpp>
#include <lockstep/train/update.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// What is known of a model's gradients, from a step's first backward to its update.
struct StepGradients {
  std::int64_t pass = 0;
  std::vector<Term> losses{};
  std::vector<std::vector<bool>> used_sets{};  ///< As in a ControlMessage.
  std::vector<bool> used{};                    ///< By any rank, once they are summed.
  bool backward_failed = false;
  double factor = 1;                      ///< What their sum still has to be multiplied by.
  std::optional<UpdateResult> reduced{};  ///< Set once `reduce` has shown them to the user.

  /// For the latest loss. The host does not know whether a weight on the device is 0.
  void note_used(std::vector<bool> used) {
    auto& loss = losses.back();
    if (!loss.weight.on_device().defined()) {
      for (std::size_t index = 0; index < used.size(); ++index)
        used_sets[0][index] = used_sets[0][index] || used[index];
      return;
    }
    loss.used_set = std::find(used_sets.begin() + 1, used_sets.end(), used) - used_sets.begin();
    if (loss.used_set == std::ssize(used_sets)) used_sets.push_back(std::move(used));
  }
};

}  // namespace lockstep::detail
