#pragma once

#include <lockstep/train/metrics.hpp>

#include <ATen/core/Tensor.h>

#include <cstdint>
#include <functional>
#include <map>
#include <string>

namespace lockstep {

/// The same on every rank, and for any number of ranks.
struct EvaluationResult {
  std::int64_t samples = 0;
  Metrics metrics{};
  /// What was gathered, by name: on the CPU, in the dataset's order.
  std::map<std::string, at::Tensor, std::less<>> rows{};
};

}  // namespace lockstep
