#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/detail/utf8.hpp>

#include <catch2/catch_test_macros.hpp>

namespace text_test {
using namespace lockstep::detail;
using namespace std::string_literals;

TEST_CASE("an integer is the whole text, and fits its type", "[core]") {
  CHECK(parse_integer<int>("-064") == -64);
  CHECK(parse_integer<std::uint8_t>("ff", 16) == 255);
  for (const auto* text : {"", " 1", "1 ", "1.0", "256", "-1"})
    CHECK_FALSE(parse_integer<std::uint8_t>(text));
}

TEST_CASE("any bytes come back from hexadecimal", "[core]") {
  CHECK(to_hex("\0\x7f\xff"s) == "007fff");
  CHECK(from_hex("007fff") == "\0\x7f\xff"s);
  for (const auto* text : {"0", "0g", "-1", " 1"}) CHECK_FALSE(from_hex(text));
}

}  // namespace text_test
