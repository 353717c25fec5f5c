#pragma once

#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>

#if defined(__aarch64__)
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

#if defined(__x86_64__) || defined(__aarch64__)
/// Assembly needs no compiler flag, unlike the intrinsics.
inline std::uint32_t crc32c_hardware(const void* data, std::size_t size, std::uint32_t so_far) {
  const auto* bytes = static_cast<const unsigned char*>(data);
  std::uint64_t crc = ~so_far;
  for (; size >= 8; size -= 8, bytes += 8) {
    std::uint64_t word = 0;
    std::memcpy(&word, bytes, 8);
#if defined(__x86_64__)
    asm volatile("crc32q %1, %0" : "+r"(crc) : "r"(word));
#else
    asm volatile(".arch_extension crc\n\tcrc32cx %w0, %w0, %x1" : "+r"(crc) : "r"(word));
#endif
  }
  return crc32c_portable(bytes, size, ~static_cast<std::uint32_t>(crc));
}
#endif

/// CRC-32C (Castagnoli). Pass the result for the bytes so far to continue with more.
inline std::uint32_t crc32c(const void* data, std::size_t size, std::uint32_t so_far = 0) {
#if defined(__x86_64__)
  if (__builtin_cpu_supports("sse4.2")) return crc32c_hardware(data, size, so_far);
#elif defined(__aarch64__)
  if ((::getauxval(AT_HWCAP) & HWCAP_CRC32) != 0) return crc32c_hardware(data, size, so_far);
#endif
  return crc32c_portable(data, size, so_far);
}

}  // namespace lockstep::detail
