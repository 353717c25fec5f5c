#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/detail/base/range.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/order/sum_tree.hpp>
#include <lockstep/run/options.hpp>

#include <cstdint>
#include <optional>
#include <string_view>

namespace lockstep::detail {

inline void require_count(std::string_view name, const std::optional<std::int64_t>& value) {
  require(value.value_or(1) > 0, "Run: {} is {}; give 1 or more", name, value.value_or(1));
}

inline void require_amount(std::string_view name, const std::optional<Amount>& amount) {
  if (!amount || (amount->unit != Unit::fraction && amount->count > 0)) return;
  fail("Run: {} is {}; give 1 or more steps, updates, samples, tokens or epochs", name, to_string(*amount));
}

inline const RunOptions& validated(const RunOptions& options) {
  require_count("micro_batch", options.micro_batch);
  require_amount("length", options.length);
  require_count("tokens_per_sample", options.tokens_per_sample);
  require_count("max_steps_per_epoch", options.max_steps_per_epoch);
  require_count("threads", options.threads);
  require_amount("checkpoints.every", options.checkpoints.every);
  require_count("stop.after_steps", options.stop.after_steps);
  require_count("reduction.bucket_bytes", options.reduction.bucket_bytes);
  require(options.check_replicas_every >= 0,
          "Run: check_replicas_every is {}; give a number of steps, or 0 for never",
          options.check_replicas_every);
  require(options.max_idle_steps >= 0, "Run: max_idle_steps is {}; give a number of steps, or 0 for any",
          options.max_idle_steps);
  for (const auto& [first, last] : options.pass_over) {
    require(first >= 1 && first <= last,
            "Run: pass_over has the steps {} to {}; count from 1, and give the first one first", first, last);
  }
  if (const auto& path = options.fingerprints; !path.empty() && !options.report.log.empty()) {
    require(std::filesystem::absolute(path).lexically_normal() !=
                std::filesystem::absolute(options.report.log).lexically_normal(),
            "Run: fingerprints and report.log are both {}; give two files", path.string());
  }
  if (const auto& limit = options.stop.time_limit) {
    require(limit->count() > 0, "Run: stop.time_limit is {} s; give a positive time", limit->count());
  }
  if (options.checkpoints.every && options.checkpoints.directory.empty()) {
    fail("Run: checkpoints.every is {}, but there is nowhere to save; set checkpoints.directory",
         to_string(*options.checkpoints.every));
  }
  const auto micro_batches = divide_up(options.batch.largest_size(), options.micro_batch);
  require(micro_batches <= SumTree::most_leaves,
          "Run: a step would have {} micro-batches; raise micro_batch to get {} at most", micro_batches,
          SumTree::most_leaves);
  return options;
}

}  // namespace lockstep::detail
