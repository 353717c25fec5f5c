#pragma once

#include <lockstep/comm/group.hpp>
#include <lockstep/comm/options.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/random/seed.hpp>

#include <ATen/DeviceAccelerator.h>
#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <exception>
#include <new>
#include <string_view>

namespace lockstep {
namespace detail {

/// Only the CUDA allocator has a type for it. The CPU allocator, the CUDA libraries and the workers of
/// LibTorch's loader say it in words.
inline bool is_out_of_memory(const std::exception& error) {
  constexpr std::array<std::string_view, 6> phrases = {
      "can't allocate memory",
      "out of memory",
      "std::bad_alloc",
      "_STATUS_ALLOC_FAILED",
      "_ALLOCATION_FAILED",
      "CUDNN_STATUS_NOT_SUPPORTED"};  // cuDNN's answer when no algorithm's workspace fits.
  const std::string_view message = error.what();
  return dynamic_cast<const c10::OutOfMemoryError*>(&error) != nullptr ||
         dynamic_cast<const std::bad_alloc*>(&error) != nullptr ||
         std::ranges::any_of(phrases, [&](auto phrase) { return message.find(phrase) != message.npos; });
}

}  // namespace detail

/// Halves a micro-batch size, from `largest`, until `trial(size)` runs out of memory on no rank.
/// The trial is one forward and backward pass, with no collective. Its random draws are undone.
/// Collective: every rank must call this. All try the same sizes, and all return or all throw.
template <std::invocable<std::int64_t> Trial>
[[nodiscard]] std::int64_t fit_micro_batch(const Group& group, std::int64_t largest, Trial&& trial) {
  enum Outcome { fits, too_large, failed };  // The worst counts.

  const auto first = group.all_reduce(largest, Reduce::min);
  detail::require(first >= 1, "fit_micro_batch: largest is {}; give 1 or more", first);
  const auto generators = generator_state(group.device());
  for (auto size = first; size >= 1; size /= 2) {
    int outcome = fits;
    std::exception_ptr failure;
    try {
      trial(size);
    } catch (const std::exception& error) {
      outcome = detail::is_out_of_memory(error) ? too_large : failed;
      if (outcome == failed) failure = std::current_exception();
    }
    const int worst = group.all_reduce(outcome, Reduce::max);
    if (failure) std::rethrow_exception(failure);
    detail::require<GroupError>(
        worst != failed, "fit_micro_batch: the trial of size {} failed on another rank; see its error", size);
    restore_generator_state(generators);
    if (!group.device().is_cpu()) at::accelerator::emptyCache();
    if (worst == fits) return size;
  }
  detail::fail(
      "fit_micro_batch: even a micro-batch of 1 runs out of memory; use a smaller model, shorter "
      "samples or a lower precision");
}

}  // namespace lockstep
