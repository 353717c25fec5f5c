#pragma once

#include <lockstep/train/metrics.hpp>

#include <ATen/core/Tensor.h>

#include <functional>
#include <map>
#include <string>

namespace lockstep {

/// What the micro-batches of all ranks have added and gathered. The same bits on every rank and any layout.
struct StepTotals {
  Metrics metrics{};
  /// By name: on the group's device, outside autograd, in the order of the micro-batches.
  std::map<std::string, at::Tensor, std::less<>> rows{};
};

}  // namespace lockstep
