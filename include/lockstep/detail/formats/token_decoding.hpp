#pragma once

#include <lockstep/detail/formats/token_format.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstdint>
#include <cstring>
#include <span>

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

}  // namespace lockstep::detail
