#include <fmt/ranges.h>
#include <lockstep/data/detail/token_formats.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/text_lines.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "data/npy_bytes.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace text_lines_test {
using namespace lockstep;
using namespace std::string_literals;
using support::npy_header;
using support::Says;
using Texts = std::vector<std::string>;
namespace fs = std::filesystem;

Texts lines_of(const fs::path& path) {
  const TextLines dataset(path, {.shuffle = {.block_size = 2, .blocks = 1}});
  Texts lines;
  for (std::int64_t index = 0; index < dataset.size(); ++index) lines.push_back(dataset.get(index));
  return lines;
}

std::string utf16(std::u16string text, bool big_endian) {
  for (auto& unit : text) unit = big_endian ? static_cast<char16_t>(unit << 8 | unit >> 8) : unit;
  return support::bytes_of(std::vector(text.begin(), text.end()));
}

TEST_CASE("text as people have it gives the same lines as clean text", "[data]") {
  const auto text = GENERATE(
      "one\n  café \n€😀\n"s, "one\n  café \n€😀"s, "one\r\n  café \r\n€😀\r\n"s, "one\r  café \r€😀\r"s,
      "\ufeffone\n  café \n\ufeff€😀\n"s, "\n\none\n \t\n\r\n  café \r\r\n€😀\n\n\x1a"s,
      utf16(u"\ufeffone\r\n  café \r\n€😀", false), utf16(u"\ufeffone\n  café \n€😀\n", true));
  const support::TempDir root;
  support::write_file(root / "données/ü.TXT", text);
  support::write_file(root / "empty.txt", "");
  support::write_file(root / "mark.txt", "\ufeff\r\n");
  CHECK(lines_of(root.path()) == Texts{"one", "  café ", "€😀"});
}

TEST_CASE("in UTF-16 only whole code units end a line", "[data]") {
  const support::TempDir root;
  support::write_file(root / "a.txt", utf16(u"\ufeff\u0a0d\u0100\u0a00\u010a\nb", GENERATE(false, true)));
  CHECK(lines_of(root.path()) == Texts{"\u0a0d\u0100\u0a00\u010a", "b"});
}

TEST_CASE("lines may be longer than what is read at a time", "[data]") {
  const support::TempDir root;
  const auto line = std::string(65535, 'a') + "€" + std::string(65533, 'b');
  support::write_file(root / "long.txt", line + "\r\n" + line + "\r\nend");
  CHECK(lines_of(root.path()) == Texts{line, line, "end"});
}

TEST_CASE("text that cannot be read is refused with its file, place and cause", "[data]") {
  const support::TempDir root;
  const auto refusal = [&](const std::string& text, const Says& says) {
    support::write_file(root / "bad.txt", text);
    CHECK_THROWS_MATCHES(lines_of(root / "bad.txt"), FileError, says);
  };
  refusal("a\r\n\r\ncaf\xe9 noir\n", {"bad.txt, line 3 (byte 8)", "not UTF-8"});
  refusal("\xc0\x80", {"line 1", "not UTF-8"});
  refusal("\xed\xa0\x80", {"line 1", "not UTF-8"});
  refusal("a\n\xe2\x82", {"line 2", "cut short"});
  refusal("a\0b\0"s, {"line 1", "zero bytes"});
  refusal("\xff\xfe\x00\xdc"s, {"surrogate"});
  refusal("\xff\xfe\x00\xd8\n\0"s, {"line 1 (byte 2)", "surrogate"});
  refusal("\xff\xfe\n\0\x61"s, {"line 2 (byte 4)", "cut short"});
  refusal("a\xe2\x82\nb", {"line 1 (byte 1)", "this is not UTF-8"});
  refusal(" \n\n", {"bad.txt", "blank"});

  support::write_file(root / "shrinks.txt", "a\nb\nc\n");
  const TextLines dataset(root / "shrinks.txt");
  support::write_file(root / "shrinks.txt", "a\n");
  CHECK_THROWS_MATCHES(dataset.get(2), FileError, Says({"shrinks.txt", "2 bytes"}));
}

TEST_CASE("a zero byte, or a lone CR among other line ends, is part of its line", "[data]") {
  const support::TempDir root;
  const Texts lines{"one", "t\0wo"s, "th\ree", "four"};
  support::write_file(root / "a.txt", fmt::to_string(fmt::join(lines, GENERATE("\n", "\r\n"))));
  CHECK(lines_of(root.path()) == lines);
}

/// The bytes that this process has read.
std::int64_t bytes_read() { return std::stoll(support::read_file("/proc/self/io").substr(sizeof("rchar:"))); }

TEST_CASE("a line costs one short read, wherever it lies and whatever its neighbours are", "[data]") {
  const support::TempDir root;
  Texts lines;
  for (int index = 0; index < 2000; ++index)
    lines.push_back(std::to_string(index) + std::string(index == 5 ? 1 << 22 : 1000, 'x'));
  support::write_file(root / "a.txt", fmt::to_string(fmt::join(lines, "\n\n")));
  const TextLines dataset(root.path());
  const auto before = bytes_read();
  for (std::int64_t index = 4; index < 2000; index += 20) REQUIRE(dataset.get(index) == lines[index]);
  CHECK(bytes_read() - before < 100 * 9000);
  CHECK((dataset.get(5) == lines[5]));
}

}  // namespace text_lines_test
