#pragma once

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <sys/mman.h>

#include <new>

namespace lockstep::detail {

/// On the CPU, with the shape and type of `like`, for brief use. In the heap, among the state that a resume
/// leaves there, it would leave a hole that stays resident.
inline at::Tensor empty_off_the_heap(const at::Tensor& like) {
  const auto bytes = like.nbytes();
  if (bytes < 64 << 10) return at::empty(like.sizes(), like.scalar_type());
  void* pages = ::mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (pages == MAP_FAILED) throw std::bad_alloc();
  return at::from_blob(
      pages, like.sizes(), [bytes](void* data) { ::munmap(data, bytes); },
      at::TensorOptions(like.scalar_type()));
}

}  // namespace lockstep::detail
