#pragma once

#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/detail/tensor_origins.hpp>
#include <lockstep/model/detail/tensors.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <ATen/ops/empty_strided.h>
#include <c10/core/Storage.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <tuple>
#include <vector>

namespace lockstep::detail {

/// What a checkpoint says of a tensor besides its values. `TensorOrigins` wrote the last six.
struct TensorDescription {
  c10::Device device = at::kCPU;
  std::vector<std::int64_t> strides{};  ///< Empty for a contiguous tensor.
  std::optional<std::int64_t> sparse_dims{};
  bool requires_grad = false;
  bool replaced = false;
  std::string same_as{};
  std::string initial{};
  std::string in_initial{};
  std::string shared_with{};
  std::int64_t offset = 0;
};

/// A tensor with these values, which shares nothing.
inline at::Tensor new_tensor(const TensorDescription& saved, const at::Tensor& values) {
  if (saved.sparse_dims) return values.to_sparse(*saved.sparse_dims).to(saved.device);
  if (saved.strides.empty()) return values.to(saved.device);
  auto tensor = at::empty_strided(values.sizes(), saved.strides, values.options().device(saved.device));
  copy_into(tensor, values);
  return tensor;
}

/// Decides, through one restore, which memory each tensor's values go to.
class TensorTargets {
 public:
  explicit TensorTargets(const InitialTensors& initial) : initial_(initial) {}

  /// Null if the program started with no tensor at `path`.
  const TensorRecord* initial(const std::string& path) const {
    const auto found = initial_.find(path);
    return found == initial_.end() ? nullptr : &found->second;
  }

  void restore(const std::string& path, const TensorDescription& saved, const at::Tensor& values,
               at::Tensor& target) {
    if (const auto made = handles_.find(saved.same_as); made != handles_.end()) {
      target = made->second;
      return;
    }
    const auto first = initial_handle(path);
    // With no first tensor, `target` may be a view that fields() has just made of the program's own memory.
    const bool in_place = !saved.replaced || (!first.defined() && saved.same_as.empty() &&
                                              saved.in_initial.empty() && saved.shared_with.empty());
    if (const auto& kept = first.defined() ? first : target; in_place && write_into(kept, saved, values)) {
      target = kept;
      return;
    }
    auto tensor = view_in_shared_memory(saved, values);
    if (!tensor.defined()) tensor = new_tensor(saved, values);
    if (const auto handle = initial_handle(saved.same_as); handle.defined()) {
      handle.set_data(tensor);
      target = handle;
    } else {
      target = tensor.set_requires_grad(saved.requires_grad);
    }
    if (!saved.same_as.empty()) handles_[saved.same_as] = target;
  }

 private:
  at::Tensor initial_handle(const std::string& path) const {
    const auto* record = initial(path);
    return record != nullptr ? record->handle() : at::Tensor();
  }

  /// False if `tensor` cannot hold the values: it has another form, or its memory already stands for others.
  bool write_into(const at::Tensor& tensor, const TensorDescription& saved, const at::Tensor& values) {
    if (!tensor.defined() || tensor.sizes() != values.sizes() || tensor.dtype() != values.dtype())
      return false;
    if (memory_of(tensor) != nullptr) {
      const auto strides = tensor.strides().vec();
      for (std::size_t dim = 0; dim < strides.size(); ++dim) {
        const bool is_expanded = strides[dim] == 0 && tensor.sizes()[dim] > 1 && tensor.numel() > 0;
        if (is_expanded && (saved.strides.empty() || saved.strides[dim] != 0) &&
            !have_same_bits(values, values.narrow(static_cast<std::int64_t>(dim), 0, 1).expand_as(values)))
          return false;
      }
      if (!written_.emplace(tensor.const_data_ptr(), tensor.sizes().vec(), strides).second)
        return have_same_bits(host_view_or_copy(tensor), values);
    }
    copy_into(tensor, values);
    return true;
  }

  /// Undefined if the tensor shares memory with none that is here.
  at::Tensor view_in_shared_memory(const TensorDescription& saved, const at::Tensor& values) {
    c10::Storage memory;
    auto offset = saved.offset;
    if (const auto* record = initial(saved.in_initial)) {
      memory = record->memory();
      offset += record->offset();
    } else if (!saved.shared_with.empty()) {
      memory = shared_.try_emplace(saved.shared_with, at::empty({0}, saved.device).storage()).first->second;
    }
    if (!memory || offset < 0) return {};
    // This grows the memory as far as it must.
    auto view = at::empty({0}, values.options().device(memory.device()))
                    .set_(memory, offset / values.element_size(), values.sizes(),
                          saved.strides.empty() ? values.strides() : at::IntArrayRef(saved.strides));
    copy_into(view, values);
    return view;
  }

  const InitialTensors& initial_;
  std::map<std::string, c10::Storage> shared_;
  std::map<std::string, at::Tensor> handles_;
  std::set<std::tuple<const void*, std::vector<std::int64_t>, std::vector<std::int64_t>>> written_;
};

}  // namespace lockstep::detail
