#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/text.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/update.hpp>

#include <fmt/format.h>

#include <cstdint>
#include <functional>
#include <optional>
#include <string>

namespace lockstep::detail {

/// The options of a `Run` or a `DataParallel` that hold for the updates of all its models.
struct UpdateSettings {
  const char* who = "";                 ///< The class that messages name.
  std::optional<std::uint64_t> seed{};  ///< Keys the default generators by step, pass and micro-batch.
  Precision precision = Precision::fp32;
  bool loss_scaling = false;
  double expected_weight = 1;  ///< Roughly a micro-batch's weight.
  ReductionOptions reduction{};
  bool full_determinism = false;
  std::optional<int> max_ranks{};
  bool shard_optimizer = false;
  std::int64_t check_replicas_every = 0;
  bool fingerprints = false;
  std::int64_t max_idle_steps = 1000;
};

/// The text is stored in checkpoints, and never changes.
inline std::string describe_scaling(const LossScalerOptions& scaler) {
  return fmt::format("growing by {} every {} steps, and backing off by {} down to {}", scaler.growth_factor,
                     scaler.growth_interval, scaler.backoff_factor, scaler.min_scale);
}

/// What a Checkpointer must know of the DataParallel that trains one of its modules.
struct ParallelSettings {
  NamedTexts deciding{};  ///< The options that decide the result.
  bool keys_generators = false;
  std::function<void()> note_resume{};
};

struct StepInfo {
  std::int64_t number = 0;                      ///< From 1.
  std::optional<std::int64_t> micro_batches{};  ///< Over all ranks. None: each rank has any number.
  Range own{};                                  ///< The micro-batches for which this rank has samples.
  std::int64_t samples = 0;
  std::optional<std::int64_t> tokens{};  ///< None: the sum of the weights given to backward.
};

}  // namespace lockstep::detail
