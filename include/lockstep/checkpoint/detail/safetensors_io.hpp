#pragma once

#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/error.hpp>

#include <ATen/core/Tensor.h>
#include <ATen/ops/empty.h>
#include <c10/core/ScalarType.h>
#include <fmt/format.h>
#include <fmt/ranges.h>

#include <bit>
#include <concepts>
#include <cstdint>
#include <functional>
#include <map>
#include <string>
#include <string_view>
#include <utility>

namespace lockstep::detail {

inline constexpr std::pair<std::string_view, at::ScalarType> safetensors_dtypes[] = {
    {"BOOL", at::kBool},
    {"U8", at::kByte},
    {"I8", at::kChar},
    {"F8_E4M3", at::kFloat8_e4m3fn},
    {"U16", at::kUInt16},
    {"I16", at::kShort},
    {"F16", at::kHalf},
    {"F8_E5M2", at::kFloat8_e5m2},
    {"U32", at::kUInt32},
    {"I32", at::kInt},
    {"F32", at::kFloat},
    {"BF16", at::kBFloat16},
    {"U64", at::kUInt64},
    {"I64", at::kLong},
    {"F64", at::kDouble},
    {"C64", at::kComplexFloat},
    {"F8_E8M0", at::kFloat8_e8m0fnu},
    {"F8_E4M3FNUZ", at::kFloat8_e4m3fnuz},
    {"F8_E5M2FNUZ", at::kFloat8_e5m2fnuz}};

/// LibTorch's name for a type that safetensors lacks.
inline std::string safetensors_dtype(const at::Tensor& tensor) {
  for (const auto& [name, type] : safetensors_dtypes) {
    if (type == tensor.scalar_type()) return std::string(name);
  }
  return c10::toString(tensor.scalar_type());
}

inline std::string dtype_and_shape(const at::Tensor& tensor) {
  return fmt::format("{} {}", safetensors_dtype(tensor), tensor.sizes().vec());
}

/// Hands out pinned memory. LibTorch rounds each block up to a power of two and keeps it, so tensors fill
/// what earlier ones have left of theirs.
class PinnedBlocks {
 public:
  at::Tensor allocate_like(const at::Tensor& tensor) {
    const auto bytes = tensor.numel() * tensor.element_size();
    const auto taken = divide_up(bytes, alignment) * alignment;
    const auto smallest = free_.lower_bound(taken);
    const auto size = static_cast<std::int64_t>(std::bit_ceil(static_cast<std::uint64_t>(taken)));
    const auto block = smallest != free_.end()
                           ? free_.extract(smallest).mapped()
                           : at::empty({size}, at::TensorOptions(at::kByte).pinned_memory(true));
    if (block.numel() > taken) free_.emplace(block.numel() - taken, block.slice(0, taken));
    return block.slice(0, 0, bytes).view(tensor.scalar_type()).view(tensor.sizes());
  }

 private:
  static constexpr std::int64_t alignment = 64;

  std::multimap<std::int64_t, at::Tensor> free_;  ///< By size.
};

/// Dense, contiguous, on the CPU, and shared with nothing. With `pinned`, a GPU's copy is only queued.
inline at::Tensor host_copy(const at::Tensor& tensor, PinnedBlocks* pinned = nullptr) {
  const auto values = tensor.detach();
  const bool queued = pinned != nullptr && values.numel() > 0;
  return (queued ? pinned->allocate_like(values) : at::empty(values.sizes(), values.scalar_type()))
      .copy_(values.layout() == at::kStrided ? values : values.to_dense(), /*non_blocking=*/queued);
}

inline at::Tensor host_view_or_copy(const at::Tensor& tensor) {
  const bool plain = tensor.is_cpu() && tensor.layout() == at::kStrided && tensor.is_contiguous() &&
                     !tensor.is_conj() && !tensor.is_neg();
  return plain ? tensor : host_copy(tensor);
}

inline at::Tensor allocate_entry(const TensorEntry& entry, c10::Device device = at::kCPU) {
  for (const auto& [name, type] : safetensors_dtypes) {
    if (name == entry.dtype) return at::empty(entry.shape, at::TensorOptions(type).device(device));
  }
  fail<FileError>("'{}' has the unsupported dtype {}", entry.name, entry.dtype);
}

inline SafetensorsHeader safetensors_header_of(const Safetensors& contents, std::string_view who) {
  SafetensorsHeader header{.metadata = contents.metadata};
  for (const auto& [name, tensor] : contents.tensors) {
    require(tensor.defined(), "{}: the tensor '{}' is undefined; leave it out", who, name);
    header.tensors.push_back(
        {.name = name, .dtype = safetensors_dtype(tensor), .shape = tensor.sizes().vec()});
  }
  lay_out(header, who);
  return header;
}

/// Calls `sink(data, size)` for each piece of the file. Holds a copy of one tensor at a time, at most.
/// `stream_placeholder(name)` does that for a tensor on the meta device.
template <class Sink>
void stream_safetensors(const Safetensors& contents, std::string_view who, const Sink& sink,
                        const std::function<void(const std::string&)>& stream_placeholder = {}) {
  const auto header = safetensors_header_of(contents, who);
  const auto bytes = encode_safetensors_header(header, who);
  sink(bytes.data(), bytes.size());
  for (const auto& entry : header.tensors) {
    if (stream_placeholder && contents.tensors.at(entry.name).is_meta()) {
      stream_placeholder(entry.name);
      continue;
    }
    const auto tensor = host_view_or_copy(contents.tensors.at(entry.name));
    sink(tensor.const_data_ptr(), tensor.nbytes());
  }
}

/// Kernels take for granted that a bool is 0 or 1.
inline void normalise_bools(const at::Tensor& contiguous) {
  if (contiguous.scalar_type() == at::kBool) contiguous.view(at::kByte).clamp_max_(1);
}

/// Reads the tensors whose name is `wanted`.
template <std::predicate<const std::string&> Wanted>
Safetensors read_safetensors(const File& file, const Wanted& wanted) {
  const auto bytes = read_safetensors_header(file);
  auto header = parse_safetensors_header(bytes, file.size(), file.path().string());
  Safetensors contents{.metadata = std::move(header.metadata)};
  for (const auto& entry : header.tensors) {
    if (!wanted(entry.name)) continue;
    checked_tensor_bytes(entry, file.path().string());
    const auto& tensor = contents.tensors[entry.name] = allocate_entry(entry);
    file.read_at(std::ssize(bytes) + entry.begin, tensor.mutable_data_ptr(), tensor.nbytes());
    normalise_bools(tensor);
  }
  return contents;
}

}  // namespace lockstep::detail
