#pragma once

#include <catch2/catch_test_macros.hpp>
#include <catch2/matchers/catch_matchers_templated.hpp>

#include <exception>
#include <functional>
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

/// The message of the `Error` that `call` throws, for a rank to return to its test.
template <class Error>
std::string error_of(const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    return error.what();
  }
  return "no error";
}

struct InjectedFailure : std::exception {};

inline void ignoring_failure(const std::function<void()>& call) { error_of<InjectedFailure>(call); }

}  // namespace support
