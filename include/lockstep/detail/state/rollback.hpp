#pragma once

#include <lockstep/detail/formats/safetensors_io.hpp>
#include <lockstep/detail/state/registry.hpp>
#include <lockstep/detail/state/saved_state.hpp>
#include <lockstep/detail/state/weight_match.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <cstring>
#include <new>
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
    if (!same_bytes(old, values)) weights_.emplace_back(weight, copy_off_the_heap(old));
  }

  void undo(c10::Device device) const {
    for (auto entry = weights_.rbegin(); entry != weights_.rend(); ++entry)
      copy_into(entry->first, entry->second);
    registry_.roll_back(before_, device);
  }

 private:
  /// Among the optimizer's new state, the copies would leave holes that stay resident.
  static at::Tensor copy_off_the_heap(const at::Tensor& values) {
    const auto bytes = values.nbytes();
    void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (pages == MAP_FAILED) throw std::bad_alloc();
    std::memcpy(pages, values.const_data_ptr(), bytes);
    return at::from_blob(
        pages, values.sizes(), [bytes](void* data) { ::munmap(data, bytes); }, values.options());
  }

  const StateRegistry& registry_;
  SavedState before_;
  std::vector<std::pair<at::Tensor, at::Tensor>> weights_;
};

}  // namespace lockstep::detail
