#pragma once

#include <lockstep/core/detail/crc32c.hpp>
#include <lockstep/core/detail/math.hpp>

#include <fmt/format.h>

#include <cstddef>
#include <cstdint>
#include <string>

namespace lockstep::detail {

/// A digest of pieces of data, in their order. It is stored in checkpoints, and never changes.
class DataDigest {
 public:
  void add(std::int64_t count) { digest_ = absorb(digest_, static_cast<std::uint64_t>(count)); }
  void add(const void* data, std::size_t size) {
    digest_ = absorb(absorb(digest_, size), crc32c(data, size));
  }

  std::string text() const { return fmt::format("{:016x}", digest_); }

 private:
  std::uint64_t digest_ = 0;
};

}  // namespace lockstep::detail
