#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__aarch64__) && defined(__linux__)
#include <sys/auxv.h>
#endif

namespace lockstep::detail {

static_assert(std::endian::native == std::endian::little, "lockstep's file formats need a little-endian CPU");

/// Entry [k][b] is the remainder of byte b followed by k zero bytes.
template <std::uint32_t polynomial>
inline constexpr auto crc_tables = [] {
  std::array<std::array<std::uint32_t, 256>, 8> tables{};
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    auto remainder = byte;
    for (auto& table : tables) {
      for (int bit = 0; bit < 8; ++bit) remainder = (remainder >> 1) ^ ((remainder & 1) * polynomial);
      table[byte] = remainder;
    }
  }
  return tables;
}();

template <std::uint32_t polynomial>
std::uint32_t crc_by_table(const void* data, std::size_t size, std::uint32_t so_far) {
  const auto* bytes = static_cast<const unsigned char*>(data);
  auto crc = ~so_far;
  for (; size >= 8; size -= 8, bytes += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes, 8);
    word ^= crc;
    crc = 0;
    for (std::size_t k = 0; k < 8; ++k) crc ^= crc_tables<polynomial>[7 - k][(word >> (8 * k)) & 0xFF];
  }
  for (; size > 0; --size, ++bytes) crc = (crc >> 8) ^ crc_tables<polynomial>[0][(crc ^ *bytes) & 0xFF];
  return ~crc;
}

inline std::uint32_t crc32c_portable(const void* data, std::size_t size, std::uint32_t so_far = 0) {
  return crc_by_table<0x82F63B78U>(data, size, so_far);
}

/// The CRC-32 of zip archives.
inline std::uint32_t zip_crc32(const void* data, std::size_t size) {
  return crc_by_table<0xEDB88320U>(data, size, 0);
}

#if defined(__linux__) && (defined(__x86_64__) || defined(__aarch64__))
/// Takes in 8 bytes. Assembly needs no compiler flag, unlike the intrinsics.
[[gnu::always_inline]] inline std::uint64_t crc32c_word(std::uint64_t crc, const unsigned char* bytes) {
  std::uint64_t word = 0;
  std::memcpy(&word, bytes, 8);
#if defined(__x86_64__)
  asm volatile("crc32q %1, %0" : "+r"(crc) : "r"(word));
#else
  asm volatile(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
#endif
  return crc;
}

inline bool has_crc32c_instruction() {
#if defined(__x86_64__)
  return __builtin_cpu_supports("sse4.2");
#else
  return (::getauxval(AT_HWCAP) & HWCAP_CRC32) != 0;
#endif
}
#else
inline std::uint64_t crc32c_word(std::uint64_t crc, const unsigned char* /*bytes*/) { return crc; }
inline bool has_crc32c_instruction() { return false; }
#endif

/// CRC-32C (Castagnoli). Pass the result for the bytes so far to continue with more.
inline std::uint32_t crc32c(const void* data, std::size_t size, std::uint32_t so_far = 0) {
  const auto* bytes = static_cast<const unsigned char*>(data);
  std::uint64_t crc = ~so_far;
  if (has_crc32c_instruction()) {
    for (; size >= 8; size -= 8, bytes += 8) crc = crc32c_word(crc, bytes);
  }
  return crc32c_portable(bytes, size, ~static_cast<std::uint32_t>(crc));
}

/// The CRC-32C of three parts of the bytes. A processor works on the three at once, in the time of one.
inline std::array<std::uint32_t, 3> crc32c_of_thirds(const void* data, std::size_t size) {
  const auto third = size / 24 * 8;
  const auto* bytes = static_cast<const unsigned char*>(data);
  std::uint64_t first = ~0U, second = ~0U, last = ~0U;
  const auto done = has_crc32c_instruction() ? third : 0;
  for (std::size_t at = 0; at < done; at += 8) {
    first = crc32c_word(first, bytes + at);
    second = crc32c_word(second, bytes + third + at);
    last = crc32c_word(last, bytes + 2 * third + at);
  }
  const auto finish = [&](std::uint64_t crc, std::size_t begin, std::size_t end) {
    return crc32c(bytes + begin + done, end - begin - done, ~static_cast<std::uint32_t>(crc));
  };
  return {finish(first, 0, third), finish(second, third, 2 * third), finish(last, 2 * third, size)};
}

}  // namespace lockstep::detail
