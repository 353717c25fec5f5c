#pragma once

#include <lockstep/core/error.hpp>

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>

namespace lockstep {

/// The stages of a step, in the order in which they decide it.
enum class StepStage { options, initial_weights, data, forward, gradient, update };

struct RunDifference {
  std::int64_t step = 0;
  StepStage stage = StepStage::options;
  std::string text{};  ///< One line, which begins with the step and names the option, samples or tensor.
};

struct RunComparison {
  std::int64_t equal_steps = 0;  ///< Before the difference, if there is one.
  std::optional<RunDifference> difference{};
};

/// Compares two files of fingerprints, from the first step that both have to the last. Options count only in
/// a step whose results differ. Throws FileError if they share no step, or a file is of another kind.
RunComparison diff_runs(const std::filesystem::path& first, const std::filesystem::path& second);

}  // namespace lockstep

#ifndef LOCKSTEP_COMPILED
#include <lockstep/report/diff_runs_inl.hpp>
#endif
