#pragma once

#include <string>
#include <typeinfo>

namespace lockstep::detail {

/// A stream that a run or an evaluation is reading, or has read and cannot restart.
struct UsedStream {
  const void* address = nullptr;
  const std::type_info* type = nullptr;
  bool for_training = false;
  bool in_use = true;
  /// The object's own bytes as it was left, which tell it from a new stream at the same address.
  std::string bytes{};
  bool bytes_changed = false;  ///< If not, its position is kept elsewhere.
};

}  // namespace lockstep::detail
