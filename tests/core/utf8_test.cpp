#include <lockstep/core/detail/text.hpp>
#include <lockstep/core/detail/utf8.hpp>

#include <catch2/catch_test_macros.hpp>

namespace utf8_test {
using namespace lockstep::detail;
using namespace std::string_literals;

TEST_CASE("UTF-8 has no overlong form, surrogate or character beyond Unicode", "[core]") {
  for (const auto& text : {""s, "a\0b"s, "é€😀"s, "\ufeffa"s, "\xf4\x8f\xbf\xbf"s}) CHECK(is_utf8(text));
  for (const auto* text :
       {"\xc0\x80", "\xed\xa0\x80", "\xed\xa0\xbd\xed\xb8\x80", "\xf4\x90\x80\x80", "a\xe2\x82", "\x80"}) {
    CHECK_FALSE(is_utf8(text));
  }
}

}  // namespace utf8_test
