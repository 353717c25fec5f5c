#pragma once

#include <lockstep/core/detail/math.hpp>
#include <lockstep/core/detail/require.hpp>

#include <algorithm>
#include <array>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <span>
#include <utility>

namespace lockstep {

/// A shuffle of [0, size) that is computed, not stored. Stored runs depend on every constant here.
///
/// A position is split into a row and a column of a nearly square grid, and a Feistel network moves it
/// within the grid. The few cells beyond `size` are moved again until they fall inside. Small grids mix
/// slowly and get more rounds; the smallest sizes follow their item through a Fisher-Yates shuffle instead.
class Permutation {
 public:
  Permutation(std::int64_t size, std::uint64_t key)
      : size_(size), key_(detail::absorb(key, static_cast<std::uint64_t>(size))) {
    detail::require(size >= 1 && size <= detail::max_dataset_size, "Permutation: size is {}; give 1 to 2^62",
                    size);
    if (size <= largest_traced) return;
    const auto bits = static_cast<int>(std::bit_width(static_cast<std::uint64_t>(size - 1)));
    column_bits_ = bits / 2;
    // With an odd number of rows, every round would be an even permutation.
    rows_ = static_cast<std::uint32_t>(2 * detail::divide_up(size, std::int64_t{2} << column_bits_));
    round_pairs_ = bits <= 12 ? 12 : bits <= 20 ? 6 : 4;
    for (std::size_t pair = 0; pair < round_pairs_; ++pair) round_keys_[pair] = draw(pair);
  }

  std::int64_t size() const { return size_; }

  std::int64_t at(std::int64_t position) const {
    detail::require(position >= 0 && position < size_, "Permutation: position is {}; give 0 to {}", position,
                    size_ - 1);
    const auto index = static_cast<std::uint64_t>(position);
    return static_cast<std::int64_t>(size_ <= largest_traced ? trace(index) : walk(index));
  }

  /// out[i] = at(first_position + i * stride), several times faster.
  void fill(std::int64_t first_position, std::span<std::int64_t> out, std::int64_t stride = 1) const {
    if (out.empty()) return;
    detail::require(first_position >= 0 && first_position < size_ && stride >= 1 &&
                        std::ssize(out) - 1 <= (size_ - 1 - first_position) / stride,
                    "Permutation: {} positions from {} in strides of {}; keep within 0 to {}", out.size(),
                    first_position, stride, size_ - 1);
#if defined(__x86_64__)
    if (__builtin_cpu_supports("avx2")) return fill_with_avx2(first_position, out, stride);
#endif
    fill_in_lanes(first_position, out, stride);
  }

 private:
  static constexpr std::int64_t largest_traced = 64;
  static constexpr std::size_t lanes = 32;

  std::uint64_t draw(std::uint64_t index) const {
    return detail::mix(key_ + (index + 1) * detail::golden_gamma);
  }

  std::uint64_t trace(std::uint64_t index) const {
    for (auto last = std::max<std::uint64_t>(index, 1); last < static_cast<std::uint64_t>(size_); ++last) {
      const auto partner = draw(last) % (last + 1);
      index = index == last ? partner : index == partner ? last : index;
    }
    return index;
  }

  std::uint64_t walk(std::uint64_t position) const {
    std::array cell{position};
    do move(cell);
    while (cell[0] >= static_cast<std::uint64_t>(size_));
    return cell[0];
  }

  /// Only the high bits are well mixed.
  [[gnu::always_inline]] static std::uint32_t hash(std::uint32_t word) {
    word *= 0x21f0aaadU;
    return (word ^ (word >> 15)) * 0x735a2d97U;
  }

  /// Loops of a fixed length over 32-bit words, which compilers turn into vector code.
  template <std::size_t Count>
  [[gnu::always_inline]] void move(std::array<std::uint64_t, Count>& cells) const {
    const auto rows = rows_;
    const auto bits = column_bits_;
    std::array<std::uint32_t, Count> row;
    std::array<std::uint32_t, Count> column;
    for (std::size_t i = 0; i < Count; ++i) {
      row[i] = static_cast<std::uint32_t>(cells[i] >> bits);
      column[i] = static_cast<std::uint32_t>(cells[i]) & ((1U << bits) - 1);
    }
    for (std::size_t pair = 0; pair < round_pairs_; ++pair) {
      const auto row_key = static_cast<std::uint32_t>(round_keys_[pair]);
      const auto column_key = static_cast<std::uint32_t>(round_keys_[pair] >> 32);
      for (std::size_t i = 0; i < Count; ++i) {
        const auto shift = static_cast<std::uint32_t>(std::uint64_t{hash(column[i] ^ row_key)} * rows >> 32);
        const auto sum = row[i] + shift;
        row[i] = std::min(sum, sum - rows);  // Modulo rows.
      }
      for (std::size_t i = 0; i < Count; ++i) column[i] ^= hash(row[i] ^ column_key) >> (32 - bits);
    }
    for (std::size_t i = 0; i < Count; ++i) {
      cells[i] = std::uint64_t{row[i]} << bits | column[i];
    }
  }

  [[gnu::always_inline]] void fill_in_lanes(std::int64_t first, std::span<std::int64_t> out,
                                            std::int64_t stride) const {
    // Unsigned, since spare lanes run past the last position.
    auto position = static_cast<std::uint64_t>(first);
    const auto step = static_cast<std::uint64_t>(stride);
    const auto last = static_cast<std::uint64_t>(size_ - 1);
    while (size_ > largest_traced && out.size() >= lanes / 8) {
      std::array<std::uint64_t, lanes> cells;
      for (auto& cell : cells) cell = std::exchange(position, position + step);
      move(cells);
      std::uint64_t outside = 0;
      for (const auto cell : cells) outside |= last - cell;
      const auto used = std::min(lanes, out.size());
      for (std::size_t i = 0; outside >> 63 != 0 && i < used; ++i) {
        if (cells[i] > last) cells[i] = walk(cells[i]);
      }
      std::memcpy(out.data(), cells.data(), used * sizeof(cells[0]));
      out = out.subspan(used);
    }
    for (auto& index : out) index = at(static_cast<std::int64_t>(std::exchange(position, position + step)));
  }

#if defined(__x86_64__)
  [[gnu::target("avx2")]] void fill_with_avx2(std::int64_t first, std::span<std::int64_t> out,
                                              std::int64_t stride) const {
    fill_in_lanes(first, out, stride);
  }
#endif

  std::int64_t size_;
  std::uint64_t key_;
  int column_bits_ = 0;
  std::uint32_t rows_ = 0;
  std::size_t round_pairs_ = 0;
  std::array<std::uint64_t, 12> round_keys_{};
};

}  // namespace lockstep
