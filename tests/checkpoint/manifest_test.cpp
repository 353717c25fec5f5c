#include <lockstep/checkpoint/catalog.hpp>
#include <lockstep/checkpoint/detail/folders.hpp>
#include <lockstep/checkpoint/detail/manifest.hpp>
#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/core/detail/file.hpp>
#include <lockstep/core/detail/json.hpp>

#include "support/errors.hpp"
#include "support/files.hpp"

namespace manifest_test {
using namespace lockstep;
using support::Says;

TEST_CASE("a manifest keeps any bytes, and any score", "[checkpoint]") {
  const detail::Manifest manifest{.step = std::numeric_limits<std::int64_t>::max(),
                                  .score = -std::numeric_limits<double>::infinity(),
                                  .settings = {{{"a/\"é", std::string("\xFF\0", 2)}}, {{"b", "\\\"[\n"}}},
                                  .tensors = {1, 0xFFFFFFFF}};
  const auto parsed = detail::parse_manifest(detail::encode_manifest(manifest, "file"), "file");
  CHECK(parsed.step == manifest.step);
  CHECK(parsed.score == manifest.score);
  CHECK(parsed.settings.must_match == manifest.settings.must_match);
  CHECK(parsed.settings.affect_bits == manifest.settings.affect_bits);
  CHECK(parsed.tensors == manifest.tensors);
}

TEST_CASE("a manifest with a right checksum and a wrong member is refused", "[checkpoint]") {
  auto good = detail::Json::parse(detail::encode_manifest({}, "file"));
  good.erase("crc32c");
  for (const auto& member : good.items()) {
    auto bad = good;
    bad[member.key()] = detail::Json::array();
    const auto rest = bad.dump().substr(1);
    CHECK_THROWS_AS(detail::parse_manifest(detail::manifest_first_line(rest) + rest, "file"), FileError);
  }
}

TEST_CASE("a manifest that could not be read back is not written", "[checkpoint]") {
  detail::Manifest manifest;
  auto* node = &manifest.objects;
  for (int depth = 0; depth < 70; ++depth) node = &(*node)["inner"];
  CHECK_THROWS_MATCHES(detail::encode_manifest(manifest, "file"), FileError, Says({"limit of 64"}));
}

}  // namespace manifest_test
