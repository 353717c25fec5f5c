#pragma once

#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/json.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/from_blob.h>
#include <c10/core/Device.h>
#include <c10/core/GradMode.h>
#include <nlohmann/json.hpp>

#include <sys/mman.h>

#include <cstdint>
#include <functional>
#include <new>
#include <string>
#include <string_view>
#include <unordered_set>

namespace lockstep::detail {

/// Objects by name, as JSON that refers to tensors by name.
struct SavedState {
  Json objects = Json::object();
  Safetensors file{};
  bool copies_are_pinned = false;
  std::unordered_set<c10::Device> copying_from{};  ///< Devices to wait for before pinned copies are read.
  /// Modules' weights are not copied, even where other tensors are.
  bool shares_weights = false;
  /// Fills a contiguous tensor on the CPU with the values of a placeholder, a tensor on the meta device.
  std::function<at::Tensor(const at::Tensor& placeholder, at::Tensor out)> load{};
  /// Is called before a module's weight is overwritten with values on the CPU.
  std::function<void(const at::Tensor& weight, const at::Tensor& values)> before_overwriting{};
};

/// Joins with '/', and escapes so that different paths never get the same text.
inline std::string state_path(const std::string& parent, std::string_view name) {
  if (parent.empty() && name == safetensors_metadata_key) return "%5F_metadata__";
  auto path = parent.empty() ? parent : parent + '/';
  for (const char c : name) path += c == '/' ? "%2F" : c == '%' ? "%25" : std::string(1, c);
  return path;
}

/// Keeps the storage and strides of `target`.
inline void copy_into(const at::Tensor& target, at::Tensor source) {
  const c10::NoGradGuard no_grad;
  auto view = target.detach();
  if (view.layout() != at::kStrided) source = source.to_sparse(view.sparse_dim());
  for (std::int64_t d = 0; view.layout() == at::kStrided && d < view.dim(); ++d) {
    // LibTorch refuses to write to an expanded tensor, whose elements share memory.
    if (view.size(d) <= 1 || view.stride(d) != 0) continue;
    view = view.narrow(d, 0, 1);
    source = source.narrow(d, 0, 1);
  }
  view.copy_(source);
}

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
