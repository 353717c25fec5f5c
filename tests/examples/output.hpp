#pragma once

#include <catch2/catch_test_macros.hpp>

#include <string>

namespace support {

inline double number_after(const std::string& label, const std::string& output) {
  INFO(output);
  REQUIRE(output.find(label) != std::string::npos);
  return std::stod(output.substr(output.find(label) + label.size()));
}

}  // namespace support
