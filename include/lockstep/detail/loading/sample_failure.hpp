#pragma once

#include <exception>
#include <string>

namespace lockstep::detail {

/// Carries what a dataset threw to the loop's thread, with the samples that it was reading.
struct SampleFailure {
  std::exception_ptr cause;
  std::string samples;
};

/// Throws the very object that the dataset threw. The samples are added to its message, or are printed if
/// its type leaves no way to do that.
[[noreturn]] void rethrow_with_samples(const SampleFailure& failure);

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/detail/loading/sample_failure_inl.hpp>
#endif
