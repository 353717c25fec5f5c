#pragma once

#include <lockstep/detail/base/range.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/_foreach_copy.h>
#include <ATen/ops/zeros.h>
#include <c10/core/GradMode.h>

#include <cstddef>
#include <cstdint>
#include <map>
#include <utility>
#include <vector>

namespace lockstep::detail {

/// One launch for each type. A GPU would copy a list of mixed types tensor by tensor.
inline void copy_all(const std::vector<at::Tensor>& to, const std::vector<at::Tensor>& from) {
  const at::NoGradGuard no_grad;
  std::map<at::ScalarType, std::pair<std::vector<at::Tensor>, std::vector<at::Tensor>>> by_type;
  for (std::size_t index = 0; index < to.size(); ++index) {
    auto& [targets, sources] = by_type[to[index].scalar_type()];
    targets.push_back(to[index]);
    sources.push_back(from[index]);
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

  /// The first buffer that it has no room for, or their number.
  std::size_t first_misfit(const std::vector<at::Tensor>& buffers) const {
    std::size_t index = 0;
    while (index < views.size() && views[index].sizes() == buffers[index].sizes() &&
           views[index].dtype() == buffers[index].dtype()) {
      ++index;
    }
    return index;
  }
};

/// Rises with most changes in place, though not with those through `data()` or by BatchNorm's kernel.
inline std::int64_t version_of(const at::Tensor& tensor) {
  return tensor.is_inference() ? 0 : tensor._version();
}

}  // namespace lockstep::detail
