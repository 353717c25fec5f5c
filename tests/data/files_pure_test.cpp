#include <lockstep/data/detail/token_formats.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/text_lines.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "data/npy_bytes.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace data_files_test {
using namespace lockstep;
using namespace std::string_literals;
using support::npy_header;
using support::Says;
using Texts = std::vector<std::string>;
namespace fs = std::filesystem;

Texts listed(const fs::path& root, const Texts& extensions) {
  Texts names;
  for (const auto& file : list_files(root, extensions)) names.push_back(file.lexically_relative(root));
  return names;
}

TEST_CASE("files are listed in the order of their bytes, without strays", "[data]") {
  const support::TempDir root;
  for (const auto* name : {"b.txt", "é.txt", "a/10.txt", "a/9.TXT", "B.Txt", "a.txt", ".DS_Store", "._b.txt",
                           ".cache/c.txt", "README.md", "b.txt~", "txt"}) {
    support::write_file(root / name, "x");
  }
  CHECK(listed(root.path(), {".txt"}) == Texts{"B.Txt", "a.txt", "a/10.txt", "a/9.TXT", "b.txt", "é.txt"});
  CHECK(listed(root.path(), {"MD"}) == Texts{"README.md"});
  CHECK(list_files(root.path()).size() == 9);
  CHECK(list_files(root / "README.md", {".txt"}) == std::vector{root / "README.md"});
  CHECK_THROWS_MATCHES(list_files(root.path(), {".bin"}), FileError, Says({root.path().native(), ".bin"}));
  CHECK_THROWS_MATCHES(list_files(root / "gone"), FileError, Says({"gone", "No such file"}));
}

TEST_CASE("links are followed, and neither loops nor second names repeat a file", "[data]") {
  const support::TempDir root;
  for (const auto* name : {"data/m.txt", "data/sub/n.txt", "blob", "elsewhere/o.txt"})
    support::write_file(root / name, "x");
  fs::create_symlink("m.txt", root / "data/latest.txt");
  fs::create_symlink("../blob", root / "data/z.txt");
  fs::create_symlink("nowhere", root / "data/stale.log");
  fs::create_directory_symlink("../elsewhere", root / "data/more");
  fs::create_directory_symlink("sub", root / "data/alias");
  fs::create_directory_symlink("..", root / "data/sub/up");
  fs::create_directory_symlink("data", root / "link");
  CHECK(listed(root / "link", {".txt"}) == Texts{"m.txt", "more/o.txt", "sub/n.txt", "z.txt"});

  fs::create_symlink("nowhere", root / "data/broken.txt");
  CHECK_THROWS_MATCHES(list_files(root / "data", {".txt"}), FileError, Says({"broken.txt", "link"}));
}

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
  refusal("a\0b\0"s, {"line 1 (byte 1)", "zero byte"});
  refusal("\xff\xfe\x00\xdc"s, {"surrogate"});
  refusal("\xff\xfe\x00\xd8\n\0"s, {"line 1 (byte 2)", "surrogate"});
  refusal("\xff\xfe\n\0\x61"s, {"line 2 (byte 4)", "cut short"});
  refusal("a\xe2\x82\nb", {"line 1 (byte 1)", "this is not UTF-8"});
  refusal(" \n\n", {"bad.txt", "blank"});

  support::write_file(root / "shrinks.txt", "a\nb\nc\n");
  const TextLines dataset(root / "shrinks.txt");
  support::write_file(root / "shrinks.txt", "a\n");
  CHECK_THROWS_MATCHES(dataset.get(2), FileError, Says({"shrinks.txt", "have gone"}));
}

std::vector<std::int64_t> tokens_of(const std::string& file, RawTokens raw = RawTokens::uint16) {
  const auto format = detail::token_format(file, std::ssize(file), raw, "t.bin");
  std::vector<std::int64_t> tokens(static_cast<std::size_t>(format.count));
  detail::decode_tokens(format, file.data() + format.offset, tokens);
  return tokens;
}

std::string llmc_header(std::int32_t count) {
  return support::bytes_of<std::int32_t>({20240520, 1, count}) + std::string(1012, '\0');
}

TEST_CASE("tokens of every width and byte order are read", "[data]") {
  using Tokens = std::vector<std::int64_t>;
  const auto bytes = "\x01\x00\xff\xff"s;
  CHECK(tokens_of(bytes, RawTokens::uint8) == Tokens{1, 0, 255, 255});
  CHECK(tokens_of(bytes) == Tokens{1, 65535});
  CHECK(tokens_of(bytes, RawTokens::uint32) == Tokens{0xffff0001});
  CHECK(tokens_of(npy_header("<i2", "(2,)") + bytes) == Tokens{1, -1});
  CHECK(tokens_of(npy_header(">u2", "(1L, 2L)") + bytes) == Tokens{256, 65535});
  CHECK(tokens_of(npy_header("<i8", "()") + support::bytes_of(Tokens{1LL << 40})) == Tokens{1LL << 40});
  CHECK(tokens_of(npy_header("<f8", "(0,)")).empty());
  CHECK(tokens_of("").empty());
  CHECK(tokens_of(llmc_header(2) + bytes) == Tokens{1, 65535});
}

TEST_CASE("a token file that cannot be read is refused with its name and the cause", "[data]") {
  const auto refusal = [](const std::string& file, std::string_view cause) {
    CHECK_THROWS_MATCHES(tokens_of(file), FileError, Says({"t.bin", cause}));
  };
  CHECK_THROWS_MATCHES(detail::token_format("text", 4, RawTokens::uint16, "t.NPY"), FileError,
                       Says({"t.NPY", "signature"}));
  refusal(llmc_header(3) + "abcd", "promises 3 tokens");
  refusal(support::bytes_of(std::vector<std::uint32_t>(300, 128000)), "32-bit tokens read as 16");
  refusal("abc", "whole number of 16-bit");
  refusal(npy_header("<f4", "(1,)") + "abcd", "type '<f4'");
  refusal(npy_header("|O", "(1,)") + "abcd", "type '|O'");
  refusal(npy_header("<u2", "(3,)") + "abcd", "promises 3 tokens");
  refusal(npy_header("|u1", "(2, 2)", "True") + "abcd", "Fortran");
  refusal(npy_header("<u2", "(-1,)"), "a dimension");
  refusal(npy_header("<u2", "(4294967296, 4294967296)"), "2^63");
  refusal(npy_header("<u2", "(1,)").substr(0, 40), "header that is whole");
  refusal("PK\x03\x04...."s, "archive");
  refusal("\x1f\x8b\x08\x00...."s, "archive");
}

/// Tokens as a tokenizer with 50,000 words might give them.
template <class Stored>
std::string some_tokens(int count, int vocabulary = 50'000) {
  std::vector<Stored> tokens(count);
  for (int i = 0; i < count; ++i) tokens[i] = static_cast<Stored>((i * 7919 + 13) % vocabulary);
  return support::bytes_of(tokens);
}

TEST_CASE("a raw file is read at its own width, and refused at any other", "[data]") {
  const auto vocabulary = GENERATE(200, 50'000);
  const std::map<RawTokens, std::string> files{
      {RawTokens::uint16, some_tokens<std::uint16_t>(400, vocabulary)},
      {RawTokens::uint32, some_tokens<std::uint32_t>(400, vocabulary)},
      {RawTokens::uint64, some_tokens<std::int64_t>(400, vocabulary)}};
  for (const auto& [stored, file] : files) {
    for (const auto& [raw, other] : files) {
      CAPTURE(vocabulary, stored, raw);
      if (raw == stored) {
        CHECK(support::bytes_of(tokens_of(file, raw)) == files.at(RawTokens::uint64));
      } else {
        const auto advice = raw < stored ? fmt::format("uint{}", 8 * static_cast<int>(stored)) : "narrower";
        CHECK_THROWS_MATCHES(tokens_of(file, raw), FileError, Says({advice}));
      }
    }
  }
}

TEST_CASE("files that name their tokens' type are read by it, and those with no tokens are refused",
          "[data]") {
  const auto llmc = [](std::int32_t signature, std::int32_t version) {
    return support::bytes_of<std::int32_t>({signature, version, 100}) + std::string(1012, '\0') +
           some_tokens<std::uint32_t>(100);
  };
  CHECK(support::bytes_of(tokens_of(llmc(20240801, 7))) == some_tokens<std::int64_t>(100));
  const auto index = "MMIDIDX\0\0\1\0\0\0\0\0\0\0\4"s;
  CHECK(detail::token_format("abcdefgh", 8, RawTokens::uint16, "t.bin", index).count == 2);
  for (const auto& [file, cause] :
       std::map<std::string, std::string>{{llmc(20240522, 1), "evaluation"},
                                          {llmc(20240326, 3), "weights"},
                                          {index, "index"},
                                          {std::string(100, 'a'), "text"},
                                          {"\x89HDF\r\n", "HDF5"},
                                          {"\2\0\0\0\0\0\0\0{\"ab"s, "safetensors"}}) {
    CHECK_THROWS_MATCHES(tokens_of(file), FileError, Says({"t.bin", cause}));
  }
}

TEST_CASE("readers take patterns and lists, and say which files they took and left", "[data]") {
  const support::TempDir root;
  for (const auto* name : {"train_0.jsonl", "train_1.jsonl", "train_2.jsonl.gz", "val_0.jsonl", "README.txt"})
    support::write_file(root / name, name);
  const TextLines training(root / "train_*");
  CHECK(training.size() == 2);
  CHECK_THAT(training.shards().origin().files,
             Says({"2 files", "train_0.jsonl, train_1.jsonl", "leaving out train_2.jsonl.gz"}));
  CHECK_THAT(TextLines(root.path()).shards().origin().files, Says({"4 files", "README.txt", "val_0.jsonl"}));
  const TextLines listed({root / "val_0.jsonl", root / "train_0.jsonl"});
  CHECK(Texts{listed.get(0), listed.get(1)} == Texts{"val_0.jsonl", "train_0.jsonl"});
  CHECK_THROWS_MATCHES(TextLines(root / "test_*"), FileError, Says({"test_*", "pattern"}));
}

TEST_CASE("lines that are too long for the cache are read one at a time", "[data]") {
  const support::TempDir root;
  const Texts lines{"a", "b", "c", "d", std::string(100, 'e'), "f", "g"};
  support::write_file(root / "a.txt", fmt::format("{}", fmt::join(lines, "\r\n")));
  const TextLines dataset(root.path(), {.shuffle = {.block_size = 3, .blocks = 1}, .cache_bytes = 20});
  for (std::int64_t index = 0; index < 7; ++index) CHECK(dataset.get(index) == lines[index]);
  support::write_file(root / "a.txt", "");
  CHECK(dataset.get(0) == "a");
  CHECK_THROWS_AS(dataset.get(3), FileError);
}

}  // namespace data_files_test
