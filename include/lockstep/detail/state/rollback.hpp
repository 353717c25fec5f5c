#pragma once

#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/off_the_heap.hpp>
#include <lockstep/detail/state/registry.hpp>
#include <lockstep/detail/state/same_bits.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/state/weight_match.hpp>

#include <ATen/core/Tensor.h>

#include <utility>
#include <vector>

namespace lockstep::detail {

/// What it takes to undo a restore. A weight is copied only once other values are about to replace it, so a
/// frozen base that the program has loaded costs nothing.
class Rollback {
 public:
  explicit Rollback(const StateRegistry& registry) : registry_(registry), before_(registry.snapshot()) {}
  Rollback(const Rollback&) = delete;
  Rollback& operator=(const Rollback&) = delete;

  void before_overwriting(const at::Tensor& weight, const at::Tensor& values) {
    const auto old = host_view_or_copy(weight);
    if (!have_same_bits(old, values))
      weights_.emplace_back(weight, empty_off_the_heap(old).copy_(old.detach()));
  }

  void undo(c10::Device device) const {
    for (auto entry = weights_.rbegin(); entry != weights_.rend(); ++entry)
      copy_into(entry->first, entry->second);
    registry_.roll_back(before_, device);
  }

 private:
  const StateRegistry& registry_;
  SavedState before_;
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_;
};

}  // namespace lockstep::detail
