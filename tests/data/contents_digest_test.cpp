#include <lockstep/data/detail/contents_digest.hpp>

namespace contents_digest_test {

lockstep::detail::DataContents contents_of(const at::Tensor& tensor) {
  lockstep::detail::ContentsDigest digest;
  digest.add(tensor);
  return digest.contents();
}

TEST_CASE("the digest of data has fixed values, whatever their strides", "[data]") {
  const auto rows = torch::arange(60, torch::kFloat).view({20, 3});
  const auto contents = contents_of(rows);
  CHECK(contents.checksum == 0xdb76b1ca97bc3f45);
  CHECK(contents.exact_checksum == 0xb348aadf9c5bb500);
  CHECK(contents.projection == Catch::Approx(-5.79802));
  CHECK(contents_of(rows.t().contiguous().t()).checksum == contents.checksum);
}

TEST_CASE("one other value anywhere in a large tensor changes the digest, and is no rounding if it is whole",
          "[data]") {
  const auto rows = torch::zeros({3'000'001}, torch::kInt);
  const auto before = contents_of(rows);
  rows[GENERATE(0, 400'000, 1'048'575, 1'048'576, 3'000'000)] = 1;
  CHECK(contents_of(rows).checksum != before.checksum);
  CHECK(!before.differs_only_by_rounding(contents_of(rows)));
}

}  // namespace contents_digest_test
