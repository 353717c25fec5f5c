#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/data/npy.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>
#include <string_view>

namespace lockstep {

/// The unsigned little-endian integers of a file that has no header. A value is the bytes of one token.
enum class RawTokens { uint8 = 1, uint16 = 2, uint32 = 4 };

namespace detail {

/// Where the tokens of a file lie, and how each is stored.
struct TokenFormat {
  std::int64_t offset = 0;
  std::int64_t count = 0;
  std::int64_t width = 2;
  bool is_signed = false;
  std::endian order = std::endian::little;
};

template <class Stored>
void widen(const char* bytes, std::endian order, std::span<std::int64_t> out) {
  const bool swap = order != std::endian::native;
  for (auto& token : out) {
    std::array<char, sizeof(Stored)> stored{};
    std::memcpy(stored.data(), bytes, stored.size());
    if (swap) std::reverse(stored.begin(), stored.end());
    token = static_cast<std::int64_t>(
        std::bit_cast<Stored>(stored));  // NOLINT(bugprone-signed-char-misuse): a number
    bytes += stored.size();
  }
}

inline void decode_tokens(const TokenFormat& format, const char* bytes, std::span<std::int64_t> out) {
  const bool is_signed = format.is_signed;
  const auto decode = format.width == 1   ? (is_signed ? widen<std::int8_t> : widen<std::uint8_t>)
                      : format.width == 2 ? (is_signed ? widen<std::int16_t> : widen<std::uint16_t>)
                      : format.width == 4 ? (is_signed ? widen<std::int32_t> : widen<std::uint32_t>)
                                          : widen<std::int64_t>;
  decode(bytes, format.order, out);
}

inline TokenFormat npy_token_format(std::string_view head, std::int64_t file_size, std::string_view name) {
  const auto header = NpyParser(head, name).parse();
  if (header.elements == 0) return {};  // Whatever its type: numpy.array([]) holds floats.

  const auto& type = header.type;
  const auto one_of = [](std::string_view choices, char c) {
    return choices.find(c) != std::string_view::npos;
  };
  require<FileError>(
      type.size() == 3 && one_of("<>|=", type[0]) && one_of("iu", type[1]) && one_of("1248", type[2]),
      "{}: the array has type '{}', but tokens are integers; save array.astype('uint32')", name, type);
  require<FileError>(!header.fortran_order || header.shape.size() <= 1,
                     "{}: the array is in Fortran order; save numpy.ascontiguousarray(array)", name);
  const TokenFormat format{.offset = header.data_offset,
                           .count = header.elements,
                           .width = type[2] - '0',
                           .is_signed = type[1] == 'i',
                           .order = type[0] == '>' ? std::endian::big : std::endian::little};
  const auto bytes = file_size - format.offset;
  require<FileError>(
      bytes % format.width == 0 && bytes / format.width == format.count,
      "{}, byte {}: the header promises {} tokens of {} bytes, but {} bytes follow; the file is "
      "cut short or holds more than one array",
      name, format.offset, format.count, format.width, bytes);
  return format;
}

inline bool is_archive(std::string_view head) {
  return head.starts_with("PK\x03\x04") || head.starts_with("\x1f\x8b\x08");
}

/// `head` is the file's first bytes, up to npy_header_limit. A .npy file is known by its signature, not by
/// its name, under which numpy.memmap also writes raw tokens.
inline TokenFormat token_format(std::string_view head, std::int64_t file_size, RawTokens raw,
                                std::string_view name) {
  if (head.starts_with(npy_magic)) return npy_token_format(head, file_size, name);
  const auto width = static_cast<std::int64_t>(raw);
  require<FileError>(!is_archive(head),
                     "{}, byte 0: this is a compressed archive (zip, .npz or gzip), not tokens; unpack it",
                     name);
  require<FileError>(file_size % width == 0,
                     "{}: {} bytes are not a whole number of {}-bit tokens; the file is cut short, or `raw` "
                     "names another width",
                     name, file_size, 8 * width);
  return {.count = file_size / width, .width = width};
}

}  // namespace detail
}  // namespace lockstep
