#pragma once

#include <functional>
#include <string>

namespace support {

/// What `call` writes to standard error.
std::string told_by(const std::function<void()>& call);

/// While it lives, every `flock` of this process fails with `code`, also within HDF5.
struct FailingLocks {
  explicit FailingLocks(int code);
  FailingLocks(const FailingLocks&) = delete;
  FailingLocks& operator=(const FailingLocks&) = delete;
  ~FailingLocks();
};

}  // namespace support
