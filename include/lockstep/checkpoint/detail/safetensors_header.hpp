#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/utf8.hpp>
#include <lockstep/core/error.hpp>

#include <nlohmann/json.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <map>
#include <string>
#include <string_view>
#include <tuple>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline constexpr std::size_t max_tensor_dimensions = 64;
inline constexpr std::string_view safetensors_metadata_key = "__metadata__";

/// 0 for a type that is not supported.
inline std::int64_t safetensors_element_bytes(std::string_view dtype) {
  constexpr std::pair<std::string_view, int> sizes[] = {
      {"BOOL", 1}, {"U8", 1},   {"I8", 1},      {"F8_E4M3", 1},     {"F8_E5M2", 1},    {"U16", 2}, {"I16", 2},
      {"F16", 2},  {"BF16", 2}, {"U32", 4},     {"I32", 4},         {"F32", 4},        {"U64", 8}, {"I64", 8},
      {"F64", 8},  {"C64", 8},  {"F8_E8M0", 1}, {"F8_E4M3FNUZ", 1}, {"F8_E5M2FNUZ", 1}};
  for (const auto& [name, bytes] : sizes) {
    if (name == dtype) return bytes;
  }
  return 0;
}

struct TensorEntry {
  std::string name{};
  std::string dtype{};
  std::vector<std::int64_t> shape{};
  std::int64_t begin = 0;  ///< In bytes, from the end of the header.
  std::int64_t end = 0;

  bool operator==(const TensorEntry&) const = default;
};

struct SafetensorsHeader {
  std::vector<TensorEntry> tensors{};  ///< In the order of their data, which has no gaps.
  std::map<std::string, std::string> metadata{};

  std::int64_t data_bytes() const { return tensors.empty() ? 0 : tensors.back().end; }
};

inline std::int64_t checked_tensor_bytes(const TensorEntry& entry, std::string_view who) {
  auto bytes = safetensors_element_bytes(entry.dtype);
  require<FileError>(bytes > 0, "{}: '{}' has the unsupported dtype {}", who, entry.name, entry.dtype);
  require<FileError>(entry.shape.size() <= max_tensor_dimensions,
                     "{}: '{}' has {} dimensions, and the limit is {}", who, entry.name, entry.shape.size(),
                     max_tensor_dimensions);
  bool empty = false;
  for (const auto size : entry.shape) {
    empty = empty || size == 0;
    // An empty tensor's other sizes must not overflow either: its strides are their product.
    require<FileError>(!__builtin_mul_overflow(bytes, std::max<std::int64_t>(size, 1), &bytes),
                       "{}: the shape of '{}' overflows 64 bits", who, entry.name);
  }
  return empty ? 0 : bytes;
}

/// Gives the tensors their offsets: widest elements first, so that each is aligned, and then by name.
inline void lay_out(SafetensorsHeader& header, std::string_view who) {
  std::sort(header.tensors.begin(), header.tensors.end(), [](const TensorEntry& a, const TensorEntry& b) {
    const auto wider = safetensors_element_bytes(a.dtype) - safetensors_element_bytes(b.dtype);
    return wider != 0 ? wider > 0 : a.name < b.name;
  });
  std::int64_t offset = 0;
  for (auto& entry : header.tensors) {
    entry.begin = offset;
    entry.end = offset += checked_tensor_bytes(entry, who);
  }
}

/// A parsed value takes ten times the memory of its text.
inline void require_few_values(std::string_view json, std::string_view who) {
  constexpr std::int64_t most = 4'000'000;
  const auto values = std::ranges::count_if(
      json, [](char letter) { return letter == ',' || letter == '[' || letter == '{'; });
  require<FileError>(values <= most,
                     "{}: its header has {} values, and the limit is {}, or some 400,000 tensors", who,
                     values, most);
}

/// All that precedes the data: 8 bytes of length, then JSON padded to a multiple of 8.
inline std::string encode_safetensors_header(const SafetensorsHeader& header, std::string_view who) {
  auto json = Json::object();
  for (const auto& [key, value] : header.metadata) {
    require(is_utf8(key) && is_utf8(value), "{}: the metadata '{}' is not valid UTF-8; encode it", who, key);
    json[std::string(safetensors_metadata_key)][key] = value;
  }
  for (const auto& entry : header.tensors) {
    require_utf8_name(entry.name, who);
    require(entry.name != safetensors_metadata_key, "{}: the name {} is reserved; rename the tensor", who,
            entry.name);
    auto& fields = json[entry.name];
    fields["dtype"] = entry.dtype;
    fields["shape"] = entry.shape;
    fields["data_offsets"] = std::vector{entry.begin, entry.end};
  }
  auto text = json.dump();
  text.append((8 - text.size() % 8) % 8, ' ');
  require_json_size(text.size(), who);
  require_few_values(text, who);
  const std::uint64_t length = text.size();
  return std::string(reinterpret_cast<const char*>(&length), 8) + text;
}

/// How many bytes precede the data, given a file's first 8 or more bytes and its size.
inline std::size_t safetensors_header_bytes(std::string_view start, std::int64_t file_bytes,
                                            std::string_view who) {
  require<FileError>(start.size() >= 8, "{}: it has {} bytes, too few for a safetensors file", who,
                     file_bytes);
  std::uint64_t length = 0;
  std::memcpy(&length, start.data(), 8);
  require<FileError>(
      length <= static_cast<std::uint64_t>(file_bytes - 8),
      "{}: its header claims {} bytes, but the file has {}; it is cut short or not safetensors", who, length,
      file_bytes);
  require_json_size(length, who);
  return 8 + length;
}

inline std::string read_safetensors_header(const File& file) {
  const auto size = file.size();
  const auto start = file.read_at(0, static_cast<std::size_t>(std::min<std::int64_t>(size, 8)));
  return file.read_at(0, safetensors_header_bytes(start, size, file.path().string()));
}

inline TensorEntry parse_tensor_entry(const std::string& name, const Json& json, std::string_view who) {
  const auto& dtype = json_member(json, "dtype");
  const auto& shape = json_member(json, "shape");
  const auto& offsets = json_member(json, "data_offsets");
  require<FileError>(dtype.is_string() && shape.is_array() && offsets.is_array() && offsets.size() == 2,
                     "{}: '{}' lacks a dtype, a shape or two data_offsets", who, name);
  TensorEntry entry{.name = name, .dtype = dtype.get<std::string>()};
  for (const auto& size : shape) entry.shape.push_back(json_count(size, who, "a tensor's size"));
  entry.begin = json_count(offsets.front(), who, "an offset");
  entry.end = json_count(offsets.back(), who, "an offset");
  // A type that lockstep lacks is an error only if its tensor is read.
  const auto bytes = safetensors_element_bytes(entry.dtype) > 0
                         ? checked_tensor_bytes(entry, who)
                         : std::max<std::int64_t>(entry.end - entry.begin, 0);
  require<FileError>(entry.end - entry.begin == bytes, "{}: '{}' needs {} bytes, but its offsets span {}",
                     who, name, bytes, entry.end - entry.begin);
  return entry;
}

/// The tensors of an accepted header cover the rest of the file exactly, so they need no more memory than it.
inline SafetensorsHeader parse_safetensors_header(std::string_view bytes, std::int64_t file_bytes,
                                                  std::string_view who) {
  const auto header_bytes = safetensors_header_bytes(bytes, file_bytes, who);
  const auto text = bytes.substr(8, header_bytes - 8);
  require_few_values(text, who);
  const auto json = parse_json_object(text, who);
  SafetensorsHeader header;
  for (const auto& [name, value] : json.get_ref<const Json::object_t&>()) {
    if (name != safetensors_metadata_key) {
      header.tensors.push_back(parse_tensor_entry(name, value, who));
    } else if (!value.is_null()) {
      require<FileError>(value.is_object(), "{}: its metadata is not an object", who);
      for (const auto& [key, text] : value.get_ref<const Json::object_t&>()) {
        require<FileError>(text.is_string(), "{}: the metadata '{}' is not a string", who, key);
        header.metadata[key] = text.get<std::string>();
      }
    }
  }
  std::sort(header.tensors.begin(), header.tensors.end(), [](const TensorEntry& a, const TensorEntry& b) {
    return std::tie(a.begin, a.end, a.name) < std::tie(b.begin, b.end, b.name);
  });
  std::int64_t offset = 0;
  for (const auto& entry : header.tensors) {
    require<FileError>(entry.begin == offset,
                       "{}: '{}' begins at byte {}, but the tensors before it end at {}", who, entry.name,
                       entry.begin, offset);
    offset = entry.end;
  }
  const auto data_bytes = file_bytes - static_cast<std::int64_t>(header_bytes);
  require<FileError>(offset == data_bytes, "{}: its tensors need {} bytes, but it holds {}", who, offset,
                     data_bytes);
  return header;
}

}  // namespace lockstep::detail
