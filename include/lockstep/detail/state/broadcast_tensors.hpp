#pragma once

#include <lockstep/checkpoint/safetensors_contents.hpp>
#include <lockstep/comm/group.hpp>
#include <lockstep/detail/formats/safetensors_header.hpp>
#include <lockstep/detail/formats/safetensors_io.hpp>

#include <string_view>

namespace lockstep::detail {

/// Collective. Gives every rank the main rank's tensors, which are contiguous and on the CPU.
inline void broadcast_tensors(const Group& group, Safetensors& contents) {
  constexpr std::string_view who = "Checkpointer";
  const auto own = safetensors_header_of(contents, who);
  const auto bytes = group.broadcast(encode_safetensors_header(own, who));
  const auto file_bytes = std::ssize(bytes) + group.broadcast(own.data_bytes());
  for (const auto& entry : parse_safetensors_header(bytes, file_bytes, who).tensors) {
    auto& tensor = contents.tensors[entry.name];
    if (!group.is_main()) tensor = allocate_entry(entry);
    // As bytes, since backends lack some dtypes.
    if (tensor.numel() > 0) group.broadcast(tensor.view(-1).view(at::kByte));
  }
}

}  // namespace lockstep::detail
