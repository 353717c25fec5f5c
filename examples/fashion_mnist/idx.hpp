// The IDX format of MNIST: a signature, big-endian dimensions, then one byte for each value.
#pragma once

#include <fmt/format.h>
#include <lockstep/core/error.hpp>

#include <cstdint>
#include <string_view>
#include <vector>

struct Idx {
  std::vector<std::int64_t> shape;
  std::string_view values;
};

inline Idx parse_idx(std::string_view bytes, std::size_t dimensions, std::string_view name) {
  const auto expect = [&](bool found, std::size_t offset, std::string_view what) {
    if (!found) throw lockstep::FileError(fmt::format("{}, byte {}: expected {}", name, offset, what));
  };
  const char signature[] = {0, 0, 8, static_cast<char>(dimensions)};
  const auto header_size = 4 + 4 * dimensions;
  expect(bytes.size() >= header_size && bytes.starts_with({signature, 4}), 0,
         fmt::format("the header of an IDX file of bytes in {} dimensions", dimensions));

  Idx idx{.shape = {}, .values = bytes.substr(header_size)};
  std::int64_t count = 1;
  for (std::size_t offset = 4; offset < header_size; offset += 4) {
    std::int64_t size = 0;
    for (const char byte : bytes.substr(offset, 4)) size = size << 8 | static_cast<unsigned char>(byte);
    expect(size >= 1 && size <= std::ssize(idx.values) / count, offset,
           fmt::format("a size that the file can hold, not {}; is it cut short?", size));
    idx.shape.push_back(size);
    count *= size;
  }
  expect(count == std::ssize(idx.values), header_size + static_cast<std::size_t>(count),
         "the end of the file");
  return idx;
}
