#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <vector>

namespace lockstep {

/// What one step did.
struct StepRecord {
  std::int64_t step = 0;     ///< Steps done, from 1.
  std::int64_t samples = 0;  ///< Samples consumed so far, across all ranks.
  std::int64_t tokens = 0;   ///< Tokens consumed so far, or 0 if unknown.
  std::int64_t global_batch = 0;
  std::int64_t epoch = 0;
  double lr = 0;
  double loss = 0;
  std::vector<std::pair<std::string, double>> metrics{};  ///< Names are any text.
};

/// Where a run's time went, in seconds.
struct TimeSpent {
  double data = 0;
  double compute = 0;
  double communication = 0;
  double checkpoint = 0;
};

}  // namespace lockstep
