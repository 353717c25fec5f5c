#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/data/raw_tokens.hpp>
#include <lockstep/detail/base/file.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/formats/npy.hpp>
#include <lockstep/detail/formats/token_checks.hpp>
#include <lockstep/detail/formats/token_decoding.hpp>
#include <lockstep/detail/formats/token_format.hpp>

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace lockstep::detail {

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

/// llm.c and its relatives start a .bin file with 256 32-bit words: a signature, a version and the count.
inline std::optional<TokenFormat> llmc_token_format(std::string_view head, std::int64_t file_size,
                                                    std::string_view name) {
  constexpr std::int64_t header_size = 1024;
  if (std::ssize(head) < header_size) return std::nullopt;
  std::array<std::int64_t, 3> words{};
  widen<std::uint32_t>(head.data(), std::endian::little, words);
  const std::int64_t width = words[0] == 20240520 && words[1] == 1   ? 2
                             : words[0] == 20240801 && words[1] == 7 ? 4
                                                                     : 0;
  // Each kind of its files has a date for a signature, and leaves most of the header empty.
  const bool is_llmc = words[0] / 100'000 == 202 && words[1] < 16 &&
                       head.find_first_not_of('\0', header_size / 2) >= header_size;
  require<FileError>(width > 0 || !is_llmc,
                     "{}, byte 0: llm.c's signature {}, version {}, marks evaluation examples, weights or a "
                     "tokenizer, not a row of tokens; leave the file out",
                     name, words[0], words[1]);
  if (width == 0) return std::nullopt;
  require<FileError>(file_size - header_size == width * words[2],
                     "{}, byte {}: llm.c's header promises {} tokens of {} bytes, but {} bytes follow; the "
                     "file is cut short",
                     name, header_size, words[2], width, file_size - header_size);
  return TokenFormat{.offset = header_size, .count = words[2], .width = width};
}

inline constexpr std::size_t megatron_index_head = 18;

/// Megatron's .idx file begins with a signature, a 64-bit version and a code for the type in its .bin file.
inline std::optional<TokenFormat> megatron_token_format(std::string_view index, std::int64_t file_size,
                                                        std::string_view name) {
  if (!index.starts_with(megatron_magic) || index.size() < megatron_index_head) return std::nullopt;
  // By code. 6 and 7 are floating-point types; 9 and 10 are fairseq's.
  constexpr std::array<std::int64_t, 11> widths{0, 1, 1, 2, 4, 8, 0, 0, 2, 4, 8};
  const std::size_t code = static_cast<unsigned char>(index[megatron_index_head - 1]);
  const auto width = code < widths.size() ? widths[code] : 0;
  require<FileError>(width > 0,
                     "{}: its .idx file gives the type code {}, but tokens are integers; leave the file out",
                     name, code);
  require<FileError>(file_size % width == 0,
                     "{}: {} bytes are not a whole number of the {}-bit tokens that its .idx file names; the "
                     "file is cut short",
                     name, file_size, 8 * width);
  return TokenFormat{.count = file_size / width, .width = width, .is_signed = code >= 2 && code <= 5};
}

/// `head` is the file's first bytes, up to npy_header_limit, and `index` those of an .idx file beside it.
inline TokenFormat token_format(std::string_view head, std::int64_t file_size, RawTokens raw,
                                const std::string& name, std::string_view index = {},
                                std::optional<std::int64_t> vocabulary = {}) {
  if (head.empty()) return {};
  if (head.starts_with(npy_magic)) return npy_token_format(head, file_size, name);
  require<FileError>(!has_extension(name, {".npy"}),
                     "{}, byte 0: NumPy's signature is missing; if these are raw tokens, name the file .bin",
                     name);
  if (const auto format = llmc_token_format(head, file_size, name)) return *format;
  const auto width = static_cast<std::int64_t>(raw);
  if (const auto format = megatron_token_format(index, file_size, name)) return *format;
  require_no_other_format(head, width, name);
  require<FileError>(file_size % width == 0,
                     "{}: {} bytes are not a whole number of {}-bit tokens; the file is cut short, or `raw` "
                     "names another width",
                     name, file_size, 8 * width);
  require_width(head, width, vocabulary.has_value(), name);
  return {.count = file_size / width, .width = width};
}

}  // namespace lockstep::detail
