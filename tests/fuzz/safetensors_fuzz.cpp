#include <lockstep/checkpoint/detail/safetensors_header.hpp>

#include <cstdlib>

namespace {
using namespace lockstep::detail;

/// An accepted header's tensors fill the file exactly, and it means the same when it is written again.
void check(std::string_view bytes, std::int64_t file_bytes) {
  SafetensorsHeader header;
  try {
    header = parse_safetensors_header(bytes, file_bytes, "input");
  } catch (const lockstep::FileError&) {
    return;
  }
  auto total = static_cast<std::int64_t>(safetensors_header_bytes(bytes, file_bytes, "input"));
  for (const auto& entry : header.tensors) {
    auto tensor_bytes = safetensors_element_bytes(entry.dtype);
    for (const auto size : entry.shape) tensor_bytes *= size;
    total += tensor_bytes;
  }
  const auto again = encode_safetensors_header(header, "output");
  const auto parsed = parse_safetensors_header(again, std::ssize(again) + header.data_bytes(), "output");
  if (total != file_bytes || parsed.tensors != header.tensors || parsed.metadata != header.metadata)
    std::abort();
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string input(reinterpret_cast<const char*>(data), size);
  check(input, std::ssize(input));
  // Few mutations keep the length in front right, so the input is also the JSON of a file with 16 data bytes.
  const std::uint64_t length = size;
  check(std::string(reinterpret_cast<const char*>(&length), 8) + input, 8 + std::ssize(input) + 16);
  return 0;
}
