#pragma once

#include <fmt/format.h>

#include <string>
#include <string_view>
#include <vector>

namespace support {

template <class Number>
std::string bytes_of(const std::vector<Number>& numbers) {
  return {reinterpret_cast<const char*>(numbers.data()), numbers.size() * sizeof(Number)};
}

/// The start of a .npy file of format 1.
inline std::string npy_header(std::string_view type, std::string_view shape,
                              std::string_view fortran = "False") {
  const auto text =
      fmt::format("{{'descr': '{}', 'fortran_order': {}, 'shape': {}, }}", type, fortran, shape);
  return std::string("\x93NUMPY\x01\x00\x76\x00", 10) + fmt::format("{:117}\n", text);
}

}  // namespace support
