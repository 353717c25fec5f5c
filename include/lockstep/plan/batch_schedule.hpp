#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep {

/// Both rules give each size below the final one an equal quota of the ramp's samples.
enum class RampRule {
  maxtext,   ///< What a stage takes beyond its quota is forgotten, so every size gets a step.
  megatron,  ///< The excess counts towards the next stage, so sizes can be jumped.
};

/// A linear ramp of the global batch size.
struct RampOptions {
  std::int64_t start = 0;
  std::int64_t increment = 0;
  std::int64_t final_size = 0;
  std::int64_t samples = 0;
  RampRule rule = RampRule::maxtext;
};

/// Sizes for one device, which may be fractions as long as the global sizes are whole.
struct PerDeviceRampOptions {
  double start = 0;
  double increment = 0;
  double final_size = 0;
  std::int64_t samples = 0;
  /// The count that the sizes were chosen for. Keep it when the run moves to other hardware.
  std::int64_t devices = 0;
  RampRule rule = RampRule::maxtext;
};

struct BatchStage {
  std::int64_t from = 0;  ///< Samples consumed.
  std::int64_t size = 0;

  bool operator==(const BatchStage&) const = default;
};

/// The global batch size as a function of the samples consumed.
class BatchSchedule {
 public:
  BatchSchedule(std::int64_t size) : BatchSchedule(std::vector<BatchStage>{{0, size}}, 1) {}

  /// A batch that was left out of some options, where it stands for one micro-batch. Elsewhere it is 1.
  BatchSchedule() : BatchSchedule(1) { is_given_ = false; }

  /// This schedule, or `size` if it was left out.
  BatchSchedule value_or(std::int64_t size) const { return is_given_ ? *this : size; }

  /// The last threshold reached applies. With `tokens_per_sample`, thresholds count tokens.
  static BatchSchedule thresholds(std::vector<BatchStage> stages,
                                  std::optional<std::int64_t> tokens_per_sample = {});

  /// "64", or thresholds such as "0:32 1.5M:64".
  static BatchSchedule parse(std::string_view text, std::optional<std::int64_t> tokens_per_sample = {});

  static BatchSchedule ramp(const RampOptions& options);
  static BatchSchedule per_device_ramp(const PerDeviceRampOptions& options);

  static BatchSchedule per_device(double size, std::int64_t devices) { return global_size(size, devices); }

  /// `rampup` is "START:INCREMENT:SAMPLES".
  static BatchSchedule parse_ramp(std::string_view rampup, std::int64_t final_size,
                                  RampRule rule = RampRule::maxtext);

  /// Every size rounded down to a multiple of `multiple`.
  BatchSchedule rounded_down(std::int64_t multiple) const;

  /// The stages, by rising threshold in samples. Neighbours differ in size.
  const std::vector<BatchStage>& stages() const { return stages_; }

  /// An index into `stages()`.
  std::size_t stage_at(std::int64_t samples) const;

  std::int64_t size_at(std::int64_t samples) const { return stages_[stage_at(samples)].size; }

  std::int64_t largest_size() const;

  /// Equal schedules give equal text. Up to eight stages it is what `parse` reads.
  std::string describe() const;

  bool operator==(const BatchSchedule& other) const { return stages_ == other.stages_; }

 private:
  BatchSchedule(std::vector<BatchStage> stages, std::int64_t tokens_per_sample);
  static std::int64_t count_increments(const RampOptions& ramp);
  static std::int64_t global_size(double per_device, std::int64_t devices);

  std::vector<BatchStage> stages_;
  bool is_given_ = true;
};

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/plan/batch_schedule_inl.hpp>
#endif
