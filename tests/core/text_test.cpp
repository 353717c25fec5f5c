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

TEST_CASE("UTF-8 has no overlong form, surrogate or character beyond Unicode", "[core]") {
  for (const auto& text : {""s, "a\0b"s, "é€😀"s, "\ufeffa"s, "\xf4\x8f\xbf\xbf"s}) CHECK(is_utf8(text));
  for (const auto* text :
       {"\xc0\x80", "\xed\xa0\x80", "\xed\xa0\xbd\xed\xb8\x80", "\xf4\x90\x80\x80", "a\xe2\x82", "\x80"}) {
    CHECK_FALSE(is_utf8(text));
  }
}

}  // namespace text_test
