#include <lockstep/data/detail/feed.hpp>
#include <lockstep/data/in_memory.hpp>
#include <lockstep/data/loader.hpp>
#include <lockstep/data/padding.hpp>
#include <lockstep/data/subset.hpp>

#include <ATen/autocast_mode.h>

#include <atomic>
#include <random>
#include <set>

#include "data/batches.hpp"
#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace collate_test {
using namespace lockstep;
using namespace support;

struct Photo {
  at::Tensor pixels;
  std::pair<at::Tensor, at::Tensor> box;

  void fields(auto&& field) {
    field("pixels", pixels);
    field("box", box);
  }
};

TEST_CASE("items of every form are collated member by member", "[data]") {
  const auto [image, label, weight, flag, name, ids] = collate(std::vector(
      3, std::tuple(at::ones({2, 2}), 7, 0.5F, true, std::string("a"), std::vector<std::uint16_t>{1, 2})));
  CHECK(image.sizes() == at::IntArrayRef{3, 2, 2});
  CHECK(label.equal(at::full({3}, 7, at::kLong)));
  CHECK(weight.scalar_type() == at::kFloat);
  CHECK(flag.scalar_type() == at::kBool);
  CHECK(name.size() == 3);
  CHECK(numbers_of(ids) == Numbers{1, 2, 1, 2, 1, 2});

  const auto photos = first_batch(std::vector(2, Photo{at::ones(5), {at::zeros(1), at::full({}, 3)}}), 2);
  CHECK(photos.pixels.sizes() == at::IntArrayRef{2, 5});
  CHECK(numbers_of(photos.box.second) == Numbers{3, 3});
  using Named = std::map<std::string, int>;
  CHECK(numbers_of(collate(std::vector<Named>{{{"x", 1}}, {{"x", 2}}}).at("x")) == Numbers{1, 2});
  CHECK_THROWS_MATCHES(collate(std::vector<Named>{{{"x", 1}}, {{"y", 2}}}), OptionError, Says({"keys"}));
}

}  // namespace collate_test
