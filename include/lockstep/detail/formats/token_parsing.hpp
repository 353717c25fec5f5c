#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/data/raw_tokens.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/npy.hpp>
#include <lockstep/detail/formats/token_format.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace lockstep::detail {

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

/// llm.c and its relatives start a .bin file with 256 32-bit words: a signature, a version and the count.
inline std::optional<TokenFormat> llmc_token_format(std::string_view head, std::int64_t file_size,
                                                    std::string_view name) {
  constexpr std::int64_t header_size = 1024;
  if (std::ssize(head) < header_size) return std::nullopt;
  std::array<std::int64_t, 3> words{};
  widen<std::uint32_t>(head.data(), std::endian::little, words);
  if (words[0] != 20240520 || words[1] != 1) return std::nullopt;
  require<FileError>(
      file_size - header_size == 2 * words[2],
      "{}, byte {}: llm.c's header promises {} tokens of 2 bytes, but {} bytes follow; the file is cut short",
      name, header_size, words[2], file_size - header_size);
  return TokenFormat{.offset = header_size, .count = words[2], .width = 2};
}

/// 32-bit tokens that are read as 16-bit ones are all valid, but every second one is nearly zero.
inline bool looks_twice_as_wide(std::string_view head) {
  std::vector<std::int64_t> halves(head.size() / 2);
  widen<std::uint16_t>(head.data(), std::endian::little, halves);
  std::array<std::int64_t, 2> highest{};
  for (std::size_t i = 0; i < halves.size(); ++i) highest[i % 2] = std::max(highest[i % 2], halves[i]);
  return halves.size() >= 512 && highest[0] >= 16 && highest[1] < 4;
}

/// `head` is the file's first bytes, up to npy_header_limit.
inline TokenFormat token_format(std::string_view head, std::int64_t file_size, RawTokens raw,
                                const std::string& name) {
  if (head.empty()) return {};
  if (head.starts_with(npy_magic)) return npy_token_format(head, file_size, name);
  require<FileError>(!has_extension(name, {".npy"}),
                     "{}, byte 0: NumPy's signature is missing; if these are raw tokens, name the file .bin",
                     name);
  if (const auto format = llmc_token_format(head, file_size, name)) return *format;
  const auto width = static_cast<std::int64_t>(raw);
  require<FileError>(!is_archive(head),
                     "{}, byte 0: this is a compressed archive (zip, .npz or gzip), not tokens; unpack it",
                     name);
  require<FileError>(file_size % width == 0,
                     "{}: {} bytes are not a whole number of {}-bit tokens; the file is cut short, or `raw` "
                     "names another width",
                     name, file_size, 8 * width);
  require<FileError>(raw != RawTokens::uint16 || !looks_twice_as_wide(head),
                     "{}, bytes 0 to {}: every second token is below 4, so these are 32-bit tokens read as "
                     "16; set `raw` to uint32, or save them as .npy",
                     name, head.size() - 1);
  return {.count = file_size / width, .width = width};
}

}  // namespace lockstep::detail
