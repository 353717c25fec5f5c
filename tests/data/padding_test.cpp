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

namespace padding_test {
using namespace lockstep;
using namespace support;

TEST_CASE("sequences are padded on either side, with a mask and lengths", "[data]") {
  const std::vector sequences{at::arange(1, 4), at::empty({0}), at::arange(7, 8)};
  const auto right = pad_sequences(sequences, {.value = -1});
  CHECK(numbers_of(right.values) == Numbers{1, 2, 3, -1, -1, -1, 7, -1, -1});
  CHECK(numbers_of(right.lengths) == Numbers{3, 0, 1});
  const auto left = pad_sequences(sequences, {.multiple_of = 2, .side = PadSide::left});
  CHECK(numbers_of(left.values) == Numbers{0, 1, 2, 3, 0, 0, 0, 0, 0, 0, 0, 7});
  CHECK(left.mask.equal(left.values != 0));
  CHECK_THROWS_MATCHES(pad_sequences({at::ones({2, 3}), at::ones({2, 4})}), OptionError, Says({"[2, 3]"}));
}

}  // namespace padding_test
