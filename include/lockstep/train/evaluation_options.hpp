#pragma once

#include <lockstep/train/precision.hpp>

#include <cstdint>
#include <optional>

namespace lockstep {

struct EvaluationOptions {
  /// Samples in a batch. `Run::evaluate` takes the run's own when this is left out.
  std::optional<std::int64_t> micro_batch{};
  /// Leaves out a last batch that is short.
  bool drop_last = false;
  /// Evaluates only this many batches from the start, counted over all ranks.
  std::optional<std::int64_t> max_batches{};
  /// Loader threads on each rank.
  int workers = 0;
  /// Keys any randomness in the dataset or the model. `Run::evaluate` takes the run's own when left out.
  std::optional<std::uint64_t> seed{};
  /// fp32 when left out; `Run::evaluate` then takes the run's own.
  std::optional<Precision> precision{};
};

}  // namespace lockstep
