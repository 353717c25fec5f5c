#pragma once

#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/require.hpp>
#include <lockstep/core/detail/utf8.hpp>
#include <lockstep/core/error.hpp>
#include <lockstep/data/detail/file_offsets.hpp>
#include <lockstep/data/detail/npy.hpp>
#include <lockstep/data/options.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <filesystem>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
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

inline constexpr std::string_view megatron_magic{"MMIDIDX\0\0", 9};

/// With fewer values than this, a file's first bytes say too little.
inline constexpr std::size_t fewest_to_judge = 32;

inline bool looks_like_text(std::string_view head) {
  const auto is_control = [](unsigned char byte) {
    return byte < ' ' && byte != '\n' && byte != '\r' && byte != '\t';
  };
  // The head may end within a character.
  return head.size() >= 2 * fewest_to_judge && std::ranges::none_of(head, is_control) &&
         decode_text(head, Encoding::utf8).utf8.size() + 3 >= head.size();
}

/// Any bytes are valid raw tokens, so the files that are often taken for them are known by their first bytes.
/// With tokens of one byte, any file but an archive may be meant.
inline void require_no_other_format(std::string_view head, std::int64_t width, std::string_view name) {
  require<FileError>(!head.starts_with("PK\x03\x04") && !head.starts_with("\x1f\x8b\x08"),
                     "{}, byte 0: this is a compressed archive (zip, .npz or gzip), not tokens; unpack it",
                     name);
  if (width == 1) return;
  const auto refuse_if = [&](bool found, std::string_view kind) {
    require<FileError>(!found,
                       "{}, byte 0: this is {}, not tokens; leave the file out, or save its tokens as .npy",
                       name, kind);
  };
  using Signature = std::pair<std::string_view, std::string_view>;
  for (const auto& [signature, kind] : {Signature{"\x89HDF", "HDF5"},
                                        {"PAR1", "Parquet"},
                                        {"ARROW1", "Arrow"},
                                        {"GGUF", "GGUF"},
                                        {"\x28\xb5\x2f\xfd", "a Zstandard archive"},
                                        {"\xfd\x37zXZ", "an xz archive"},
                                        {"BZh91AY", "a bzip2 archive"},
                                        {"\x80\x02\x8a\x0a", "a file of torch.save"},
                                        {"\x80\x04\x95", "a pickle"},
                                        {"\x80\x05\x95", "a pickle"},
                                        {megatron_magic, "Megatron's index"}}) {
    refuse_if(head.starts_with(signature), kind);
  }
  refuse_if(head.size() > 10 && head.substr(4, 6) == std::string_view("\0\0\0\0{\"", 6), "safetensors");
  require<FileError>(
      !looks_like_text(head),
      "{}, byte 0: this is text, not tokens; tokenize it, or set `raw` to uint8 to train on its bytes", name);
}

/// True if the values of `head`, at `width` bytes each, are small for that width, as tokens are. A vocabulary
/// may reach into the third byte.
inline bool looks_like_tokens(std::string_view head, std::int64_t width) {
  const auto values = head.size() / static_cast<std::size_t>(width);
  if (values < fewest_to_judge) return false;
  std::vector<std::int64_t> halves(2 * values);
  decode_tokens({.width = width / 2}, head.data(), halves);
  std::size_t nonzero_low = 0;
  std::int64_t highest_low = 0, highest_high = 0;
  for (std::size_t i = 0; i < halves.size(); i += 2) {
    nonzero_low += halves[i] != 0 ? 1 : 0;
    highest_low = std::max(highest_low, halves[i]);
    highest_high = std::max(highest_high, halves[i + 1]);
  }
  if (width == 4 && highest_low >= 16)
    return highest_high < 4 && (values >= 256 || 2 * nonzero_low >= values);
  return highest_high == 0 && highest_low >= 2 && 2 * nonzero_low >= values;
}

/// Wider tokens that are read as 16-bit ones would leave every second token near 0, with no error.
inline void require_16_bit_tokens(std::string_view head, std::string_view name) {
  for (const std::int64_t width : {8, 4}) {
    require<FileError>(
        !looks_like_tokens(head, width),
        "{0}, bytes 0 to {1}: half of the tokens or more are nearly 0, so these look like {2}-bit "
        "tokens read as 16; set `raw` to uint{2}, or to uint16 if that is right",
        name, head.size() - 1, 8 * width);
  }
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

inline std::filesystem::path megatron_index_of(std::filesystem::path path) {
  return path.replace_extension(".idx");
}

inline bool has_megatron_index(const std::filesystem::path& path) {
  if (megatron_index_of(path) == path || !std::filesystem::exists(megatron_index_of(path))) return false;
  const File index(megatron_index_of(path));
  return index.size() >= std::ssize(megatron_magic) &&
         index.read_at(0, megatron_magic.size()) == megatron_magic;
}

/// Megatron keeps its sample orders beside the tokens, as arrays of integers.
inline bool is_megatron_cache(const std::filesystem::path& path) {
  return path.native().ends_with("_idx.npy") || path.native().ends_with("_index.npy");
}

/// The .idx file has a signature, a 64-bit version, a code for the type, and the counts of sequences and, but
/// in fairseq's, of documents. Then come each sequence's 32-bit length and each one's 64-bit offset.
inline TokenFormat megatron_token_format(const File& tokens) {
  const File index(megatron_index_of(tokens.path()));
  const auto name = tokens.path().string();
  const auto number_at = [&](std::int64_t offset, std::int64_t width) {
    std::int64_t number = 0;
    decode_tokens({.width = width}, index.read_at(offset, static_cast<std::size_t>(width)).data(),
                  {&number, 1});
    return number;
  };
  // By code. 6 and 7 are floating-point types; 9 and 10 are fairseq's.
  constexpr std::array<std::int64_t, 11> widths{0, 1, 1, 2, 4, 8, 0, 0, 2, 4, 8};
  const auto code = number_at(17, 1);
  const auto width = code < std::ssize(widths) ? widths[static_cast<std::size_t>(code)] : 0;
  require<FileError>(width > 0,
                     "{}: its .idx file gives the type code {}, but tokens are integers; leave the file out",
                     name, code);
  // Only the type is needed, so an index that is cut short says nothing of the length.
  auto sequences = index.size() >= 26 ? number_at(18, 8) : 0;
  const auto has_sequences_after = [&](std::int64_t header) {
    return sequences <= (index.size() - header) / 12;
  };
  const bool is_fairseqs =
      has_sequences_after(26) && index.size() == 26 + 12 * std::max<std::int64_t>(sequences, 0);
  if (!is_fairseqs && !has_sequences_after(34)) sequences = 0;
  const std::int64_t lengths = is_fairseqs ? 26 : 34;
  const auto last_offset = sequences > 0 ? number_at(lengths + 12 * sequences - 8, 8) : 0;
  const auto last_bytes = sequences > 0 ? number_at(lengths + 4 * sequences - 4, 4) * width : 0;
  require<FileError>(tokens.size() % width == 0 && last_offset <= tokens.size() - last_bytes,
                     "{}: it has {} bytes, but its .idx file has {}-bit tokens up to {} bytes after byte {}; "
                     "the file is cut short",
                     name, tokens.size(), 8 * width, last_bytes, last_offset);
  return {.count = tokens.size() / width, .width = width, .is_signed = code >= 2 && code <= 5};
}

/// `head` is the file's first bytes, up to npy_header_limit. A file named .npy may have no header, as OLMo's.
inline TokenFormat token_format(std::string_view head, std::int64_t file_size, std::optional<RawTokens> raw,
                                const std::string& name) {
  if (head.empty()) return {};
  if (head.starts_with(npy_magic)) return npy_token_format(head, file_size, name);
  if (const auto format = llmc_token_format(head, file_size, name)) return *format;
  const auto width = static_cast<std::int64_t>(raw.value_or(RawTokens::uint16));

  require_no_other_format(head, width, name);
  require<FileError>(file_size % width == 0,
                     "{}: {} bytes are not a whole number of {}-bit tokens; the file is cut short, or `raw` "
                     "names another width",
                     name, file_size, 8 * width);
  if (!raw) require_16_bit_tokens(head, name);
  return {.count = file_size / width, .width = width};
}

}  // namespace lockstep::detail
