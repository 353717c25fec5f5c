#include <lockstep/data/detail/token_formats.hpp>
#include <lockstep/data/file_list.hpp>
#include <lockstep/data/text_lines.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include "data/npy_bytes.hpp"
#include "support/errors.hpp"
#include "support/files.hpp"

namespace token_formats_test {
using namespace lockstep;
using namespace std::string_literals;
using support::npy_header;
using support::Says;
using Texts = std::vector<std::string>;
namespace fs = std::filesystem;

std::vector<std::int64_t> tokens_of(const std::string& file, std::optional<RawTokens> raw = {}) {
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

TEST_CASE("a raw file is read at the width that is stated, and otherwise must look like 16 bits", "[data]") {
  const auto vocabulary = GENERATE(200, 50'000);
  const std::map<RawTokens, std::string> files{
      {RawTokens::uint16, some_tokens<std::uint16_t>(400, vocabulary)},
      {RawTokens::uint32, some_tokens<std::uint32_t>(400, vocabulary)},
      {RawTokens::uint64, some_tokens<std::int64_t>(400, vocabulary)}};
  for (const auto& [stored, file] : files) {
    CAPTURE(vocabulary, stored);
    CHECK(support::bytes_of(tokens_of(file, stored)) == files.at(RawTokens::uint64));
    CHECK(tokens_of(file, RawTokens::uint16).size() == file.size() / 2);
    if (stored == RawTokens::uint16) {
      CHECK(tokens_of(file) == tokens_of(file, stored));
    } else {
      CHECK_THROWS_MATCHES(tokens_of(file), FileError,
                           Says({fmt::format("uint{}", 8 * static_cast<int>(stored))}));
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

}  // namespace token_formats_test
