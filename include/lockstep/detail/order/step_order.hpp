#pragma once

#include <lockstep/core/units.hpp>
#include <lockstep/detail/base/named_texts.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <cstdint>
#include <optional>

namespace lockstep::detail {

/// What is known of a source's steps without reading any.
class StepOrder {
 public:
  virtual ~StepOrder() = default;

  /// What must be equal on all ranks and on resume.
  virtual NamedTexts identity() const = 0;
  /// Of a run that has come to `start`, perhaps under other options.
  virtual RunExtent extent(Amount length, std::optional<std::int64_t> tokens_per_sample,
                           const Progress& start) const = 0;

  /// Where a run goes on whose batch or data have changed. The position of `saved` counts from the start of
  /// its epoch, if its source could restart.
  virtual Progress carry_over(const Progress& saved) const = 0;
};

}  // namespace lockstep::detail
