#pragma once

#include <c10/util/Exception.h>

#include <algorithm>
#include <array>
#include <exception>
#include <new>
#include <string_view>

namespace lockstep::detail {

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

}  // namespace lockstep::detail
