#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/traits.hpp>
#include <lockstep/core/state.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <optional>
#include <string_view>
#include <tuple>
#include <type_traits>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// torch::data::Example, known by its members because its header is slow to compile.
template <class T>
concept ExampleLike = requires(T example) {
  typename T::DataType;
  typename T::TargetType;
  example.data;
};

template <class T>
concept TupleLike = instance_of<T, std::pair> || instance_of<T, std::tuple>;

/// Calls `visit(at::Tensor&)` on each tensor of an item or a batch.
template <class T, class Visit>
void for_each_tensor(T& value, const Visit& visit) {
  if constexpr (std::is_same_v<T, at::Tensor>) {
    if (value.defined()) visit(value);
  } else if constexpr (HasFields<T>) {
    value.fields([&](std::string_view, auto& field) { for_each_tensor(field, visit); });
  } else if constexpr (TupleLike<T>) {
    std::apply([&](auto&... parts) { (for_each_tensor(parts, visit), ...); }, value);
  } else if constexpr (ExampleLike<T>) {
    for_each_tensor(value.data, visit);
    if constexpr (!std::is_void_v<typename T::TargetType>) for_each_tensor(value.target, visit);
  } else if constexpr (instance_of<T, std::optional>) {
    if (value) for_each_tensor(*value, visit);
  } else if constexpr (requires { typename T::mapped_type; }) {
    for (auto& entry : value) for_each_tensor(entry.second, visit);
  } else if constexpr (requires { *value.begin(); }) {
    if constexpr (!std::is_arithmetic_v<typename T::value_type>) {
      for (auto& element : value) for_each_tensor(element, visit);
    }
  } else {
    static_assert(std::is_scalar_v<T>,
                  "lockstep cannot find the tensors in this batch; list its members in "
                  "void fields(auto&& field) { field(\"image\", image); ... }");
  }
}

/// Compares two tensors on one device, and waits for that device. Unlike in `equal`, a NaN matches itself.
inline bool have_same_bits(const at::Tensor& a, const at::Tensor& b) {
  if (a.dtype() != b.dtype() || a.numel() != b.numel()) return false;
  if (a.numel() == 0) return true;
  if (a.is_cpu() && a.is_contiguous() && b.is_contiguous())
    return std::memcmp(a.const_data_ptr(), b.const_data_ptr(), a.nbytes()) == 0;
  const auto bytes = [](const at::Tensor& tensor) {
    return tensor.detach().contiguous().view(-1).view(at::kByte);
  };
  return bytes(a).equal(bytes(b));
}

/// Copies with one launch for each type. A GPU would copy a list of mixed types tensor by tensor.
inline void copy_all(const std::vector<at::Tensor>& to, const std::vector<at::Tensor>& from) {
  const at::NoGradGuard no_grad;
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_type;
  for (std::size_t index = 0; index < to.size(); ++index) {
    const auto type = to[index].scalar_type();
    // CUDA's batched copy has no wide unsigned types.
    const bool as_signed = c10::isBarebonesUnsignedType(type) && from[index].scalar_type() == type;
    const auto viewed = [&](const at::Tensor& tensor) {
      return as_signed ? tensor.view(type == at::kUInt16   ? at::kShort
                                     : type == at::kUInt32 ? at::kInt
                                                           : at::kLong)
                       : tensor;
    };
    auto& [targets, sources] = by_type[type];
    targets.push_back(viewed(to[index]));
    sources.push_back(viewed(from[index]));
  }
  for (const auto& [type, lists] : by_type) at::_foreach_copy_(lists.first, lists.second);
}

/// Room for some buffers in one tensor, so that one collective carries them all.
struct BufferCopy {
  at::Tensor bytes;
  std::vector<at::Tensor> views;

  BufferCopy() = default;

  BufferCopy(const std::vector<at::Tensor>& buffers, c10::Device device) {
    constexpr std::int64_t alignment = 16;
    const auto size_of = [](const at::Tensor& buffer) { return buffer.numel() * buffer.element_size(); };
    std::vector<std::int64_t> offsets{0};
    for (const auto& buffer : buffers)
      offsets.push_back(divide_up(offsets.back() + size_of(buffer), alignment) * alignment);
    bytes = at::zeros(offsets.back(), at::TensorOptions(device).dtype(at::kByte));
    for (std::size_t index = 0; index < buffers.size(); ++index) {
      const auto& buffer = buffers[index];
      views.push_back(
          bytes.narrow(0, offsets[index], size_of(buffer)).view(buffer.scalar_type()).view(buffer.sizes()));
    }
  }

  /// The index of the first buffer that this copy has no room for, or the number of buffers.
  std::size_t first_misfit(const std::vector<at::Tensor>& buffers) const {
    std::size_t index = 0;
    while (index < views.size() && views[index].sizes() == buffers[index].sizes() &&
           views[index].dtype() == buffers[index].dtype()) {
      ++index;
    }
    return index;
  }
};

/// A counter that rises with most changes in place, though not with those through `data()` or by BatchNorm's
/// kernel.
inline std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

/// Copies values, and keeps the storage and strides of `target`.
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

}  // namespace lockstep::detail
