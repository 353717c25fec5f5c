#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/plan/detail/shares.hpp>

#include <algorithm>
#include <cstdint>
#include <optional>

namespace lockstep {

/// Fields that RunOptions also has mean the same here.
struct MemoryOptions {
  std::int64_t parameters = 0;
  std::int64_t micro_batches = 1;  ///< In a step, over all ranks.
  int world_size = 1;
  bool full_determinism = false;
  std::optional<int> max_ranks{};
  bool shard_optimizer = false;
  bool master_weights = false;  ///< The weights then have 16 bits, and otherwise 32.
  int moments = 2;              ///< Numbers that the optimizer keeps for each parameter.
};

/// The memory of one rank, in bytes.
struct RankMemory {
  std::int64_t weights = 0;
  std::int64_t gradients = 0;
  std::int64_t optimizer = 0;

  std::int64_t total() const { return weights + gradients + optimizer; }
};

/// What grows with the model on the rank that needs most, if no one tensor dominates. Activations, buckets in
/// transit and LibTorch itself come on top.
inline RankMemory estimate_memory(const MemoryOptions& options) {
  const auto require_within = [](const char* name, std::int64_t value, std::int64_t least,
                                 std::int64_t most) {
    detail::require(value >= least && value <= most, "estimate_memory: {} is {}; give {} to {}", name, value,
                    least, most);
  };
  require_within("parameters", options.parameters, 1, std::int64_t{1} << 50);
  require_within("micro_batches", options.micro_batches, 1, 1 << 24);
  require_within("world_size", options.world_size, 1, 1 << 24);
  require_within("max_ranks", options.max_ranks.value_or(1), 1, 1 << 30);
  require_within("moments", options.moments, 0, 100);

  const detail::StepChains chains(options.micro_batches, options.max_ranks);
  int buffers = 1;
  for (int rank = 0; options.full_determinism && rank < options.world_size; ++rank) {
    const auto share = chains.share(rank, options.world_size);
    int depth = 0;
    for (auto index = share.begin; index < share.end; ++index) {
      depth += 1 - chains.merges_after(index, share.begin);
      buffers = std::max(buffers, depth);
    }
  }
  const auto kept = detail::divide_up(options.parameters, options.shard_optimizer ? options.world_size : 1);
  return {.weights = options.parameters * (options.master_weights ? 2 : 4),
          .gradients = options.parameters * 4 * buffers,
          .optimizer = kept * 4 * (options.moments + (options.master_weights ? 1 : 0))};
}

}  // namespace lockstep
