#pragma once

#include <lockstep/core/detail/require.hpp>

#include <c10/core/Device.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

namespace lockstep::detail {

class StepState;

/// Keys the default generators for each part that a loop of the program's own visits. A part's key counts its
/// earlier visits that drew, so a loop that only reads changes nothing, whichever ranks make it.
class PartKeys {
 public:
  PartKeys(std::uint64_t seed, std::int64_t first, std::int64_t count, c10::Device device,
           std::weak_ptr<const StepState> step)
      : seed_(seed),
        first_(first),
        device_(device),
        step_(std::move(step)),
        draws_(static_cast<std::size_t>(count)) {}

  /// By this rank's parts. They are saved with those.
  std::vector<std::int64_t>& draws() { return draws_; }

  /// One loop. Afterwards the generators are as they were.
  class Loop;

  /// Null inside another such loop or a micro-batch, whose key stands.
  static std::shared_ptr<Loop> begin_loop(const std::shared_ptr<PartKeys>& keys);
  /// Does nothing on another thread than the loop's.
  static void visit(Loop& loop, std::ptrdiff_t part);

 private:
  std::uint64_t seed_;
  std::int64_t first_;
  c10::Device device_;
  std::weak_ptr<const StepState> step_;
  std::vector<std::int64_t> draws_;
};

}  // namespace lockstep::detail

#ifndef LOCKSTEP_COMPILED
#include <lockstep/run/detail/part_keys_inl.hpp>
#endif
