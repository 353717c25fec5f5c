#pragma once

#include <lockstep/core/error.hpp>
#include <lockstep/detail/base/require.hpp>
#include <lockstep/detail/base/unicode.hpp>
#include <lockstep/detail/formats/token_decoding.hpp>

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

namespace lockstep::detail {

inline constexpr std::string_view megatron_magic{"MMIDIDX\0\0", 9};

/// With fewer values than this, a file's first bytes say too little.
inline constexpr std::size_t fewest_to_judge = 32;

inline bool looks_like_text(std::string_view head) {
  const auto is_control = [](unsigned char byte) {
    return byte < ' ' && byte != '\n' && byte != '\r' && byte != '\t';
  };
  // The head may end within a character.
  return head.size() >= 2 * fewest_to_judge && std::ranges::none_of(head, is_control) &&
         decode_text(head, Encoding::utf8).bytes_read + 3 >= head.size();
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

/// The two halves of each value in some bytes.
struct Halves {
  std::size_t values = 0;
  std::size_t nonzero_low = 0;
  std::size_t nonzero_high = 0;
  std::int64_t highest_low = 0;
  std::int64_t highest_high = 0;
  bool varied = false;

  Halves(std::string_view head, std::int64_t width) : values(head.size() / static_cast<std::size_t>(width)) {
    std::vector<std::int64_t> halves(2 * values);
    decode_tokens({.width = width / 2}, head.data(), halves);
    for (std::size_t i = 0; i < halves.size(); i += 2) {
      nonzero_low += halves[i] != 0 ? 1 : 0;
      nonzero_high += halves[i + 1] != 0 ? 1 : 0;
      highest_low = std::max(highest_low, halves[i]);
      highest_high = std::max(highest_high, halves[i + 1]);
      varied = varied || halves[i] != halves[0] || halves[i + 1] != halves[0];
    }
  }

  /// Whether the values are small for their width, as tokens are. A vocabulary may reach into the third byte.
  bool are_tokens(std::int64_t width) const {
    if (values < fewest_to_judge) return false;
    if (width == 4 && highest_low >= 16)
      return highest_high < 4 && (values >= 256 || 2 * nonzero_low >= values);
    return highest_high == 0 && highest_low >= 2 && 2 * nonzero_low >= values;
  }

  /// Whether each value looks like two. One half repeated throughout says nothing about the width.
  bool are_pairs() const {
    return varied && values >= fewest_to_judge && 2 * nonzero_high >= values &&
           highest_high >= std::max<std::int64_t>(highest_low / 4, 4);
  }
};

/// A width that is too narrow leaves every second token near 0, and one that is too wide makes huge tokens,
/// which a vocabulary refuses by itself.
inline void require_width(std::string_view head, std::int64_t width, bool has_vocabulary,
                          std::string_view name) {
  for (std::int64_t wider = 8; wider > width; wider /= 2) {
    require<FileError>(!Halves(head, wider).are_tokens(wider),
                       "{0}, bytes 0 to {1}: half of the tokens or more are nearly 0, so these are {2}-bit "
                       "tokens read as {3}; set `raw` to uint{2}, or save them as .npy",
                       name, head.size() - 1, 8 * wider, 8 * width);
  }
  require<FileError>(width < 4 || has_vocabulary || !Halves(head, width).are_pairs(),
                     "{}, bytes 0 to {}: read as {}-bit tokens, these are huge; set `raw` to a narrower type "
                     "or, if they are right, give `vocabulary`",
                     name, head.size() - 1, 8 * width);
}

}  // namespace lockstep::detail
