#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace safetensors_header_test {
using namespace lockstep;
using support::Says;

std::string with_length(const std::string& json, std::uint64_t length) {
  return std::string(reinterpret_cast<const char*>(&length), 8) + json;
}

detail::SafetensorsHeader parse(const std::string& json, std::int64_t data_bytes) {
  const auto bytes = with_length(json, json.size());
  return detail::parse_safetensors_header(bytes, std::ssize(bytes) + data_bytes, "file");
}

std::string one(std::string_view dtype, std::string_view shape, std::string_view offsets) {
  return fmt::format(R"({{"t":{{"dtype":"{}","shape":[{}],"data_offsets":[{}]}}}})", dtype, shape, offsets);
}

TEST_CASE("a safetensors header has fixed bytes, with every tensor aligned", "[checkpoint]") {
  detail::SafetensorsHeader header{{{"a", "U8", {3}}, {"c", "F64", {}}, {"b", "F64", {0, 2}}}, {{"k", "v"}}};
  detail::lay_out(header, "file");
  const auto bytes = detail::encode_safetensors_header(header, "file");
  const std::string json =
      R"({"__metadata__":{"k":"v"},"a":{"data_offsets":[8,11],"dtype":"U8","shape":[3]},)"
      R"("b":{"data_offsets":[0,0],"dtype":"F64","shape":[0,2]},)"
      R"("c":{"data_offsets":[0,8],"dtype":"F64","shape":[]}})";
  CHECK(bytes == with_length(fmt::format("{:192}", json), 192));
  CHECK(detail::parse_safetensors_header(bytes, 211, "file").tensors == header.tensors);
}

TEST_CASE("a safetensors header that misstates a size or an offset is refused", "[checkpoint]") {
  const std::string pair = R"({"a":{"dtype":"U8","shape":[2],"data_offsets":[0,2]},)"
                           R"("b":{"dtype":"U8","shape":[2],"data_offsets":[1,3]}})";
  std::string many_dimensions = "1";
  for (int i = 0; i < 64; ++i) many_dimensions += ",1";
  const std::tuple<std::string, int, std::string> cases[] = {
      {one("F32", "2", "0,8"), 7, "need 8 bytes, but it holds 7"},
      {one("F32", "2", "0,8"), 9, "need 8 bytes, but it holds 9"},
      {one("F32", "2", "0,4"), 4, "needs 8 bytes"},
      {one("F32", "2", "8,0"), 8, "span -8"},
      {one("F32", "2", "4,12"), 12, "begins at byte 4"},
      {pair, 3, "begins at byte 1"},
      {one("F32", "-2", "0,8"), 8, "-2, not a count"},
      {one("F32", "2.0", "0,8"), 8, "2.0, not a count"},
      {one("U8", "9223372036854775808", "0,0"), 0, "not a count"},
      {one("F32", "4294967296,4294967296", "0,0"), 0, "overflows"},
      {one("F32", "0,4294967296,4294967296", "0,0"), 0, "overflows"},
      {one("U8", many_dimensions, "0,1"), 1, "65 dimensions"},

      {one("F32", "2", "0"), 8, "two data_offsets"},
      {R"({"t":3})", 0, "lacks a dtype"},
      {R"({"__metadata__":{"k":1}})", 0, "not a string"},
      {"[]", 0, "JSON object"},
      {"", 0, "JSON object"},
      {std::string("{}\0x", 4), 0, "zero byte"},
      {"{\"t\":" + std::string(100'000, '['), 0, "nests deeper"}};
  for (const auto& [json, data_bytes, message] : cases) {
    CHECK_THROWS_MATCHES(parse(json, data_bytes), FileError, Says({"file: ", message}));
  }
}

TEST_CASE("the size of a header or a manifest is checked before it is read", "[checkpoint]") {
  const support::TempDir directory;
  const auto path = directory / "manifest.json";
  const auto read = [&] { return detail::read_safetensors_header(detail::File(path)); };
  support::write_file(path, "abc");
  CHECK_THROWS_MATCHES(read(), FileError, Says({"3 bytes"}));
  support::write_file(path, with_length("{}", ~std::uint64_t{0}));
  CHECK_THROWS_MATCHES(read(), FileError, Says({"claims 18446744073709551615"}));
  support::write_file(path, with_length("{}", detail::max_json_bytes + 1));
  std::filesystem::resize_file(path, detail::max_json_bytes + 9);
  CHECK_THROWS_MATCHES(read(), FileError, Says({"limit is 67108864"}));
  CHECK_THROWS_MATCHES(detail::read_manifest(directory.path()), FileError, Says({"limit is 67108864"}));
}

}  // namespace safetensors_header_test
