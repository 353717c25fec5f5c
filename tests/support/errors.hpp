#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_templated.hpp>

#include <exception>
#include <initializer_list>
#include <string>
#include <string_view>
#include <vector>

namespace support {

/// Matches a text, or an exception's message, that holds all the parts:
/// `CHECK_THROWS_MATCHES(call(), OptionError, Says({"rank", "7"}))`.
class Says : public Catch::Matchers::MatcherGenericBase {
 public:
  Says(std::initializer_list<std::string_view> parts) : parts_(parts.begin(), parts.end()) {}

  bool match(const std::exception& error) const { return match(std::string(error.what())); }
  bool match(const std::string& text) const {
    for (const auto& part : parts_) {
      if (text.find(part) == std::string::npos) return false;
    }
    return true;
  }

  std::string describe() const override {
    std::string text = "says";
    for (const auto& part : parts_) text += " \"" + part + '"';
    return text;
  }

 private:
  std::vector<std::string> parts_;
};

}  // namespace support
