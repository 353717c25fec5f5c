#include <lockstep/plan/permutation.hpp>

#include <catch2/catch_test_macros.hpp>
#include <catch2/generators/catch_generators.hpp>

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <vector>

#include "support/errors.hpp"

namespace permutation_test {
using namespace lockstep;
using Indices = std::vector<std::int64_t>;
constexpr auto huge = std::int64_t{1} << 62;

Indices first(std::int64_t count, const Permutation& order) {
  Indices indices(static_cast<std::size_t>(count));
  order.fill(0, indices);
  return indices;
}

/// Chi-squared against equal counts, in standard deviations from what chance gives.
template <class Cell>
double deviation(const std::map<Cell, int>& counts, double cells) {
  double total = 0;
  double squares = 0;
  for (const auto& [cell, count] : counts) {
    total += count;
    squares += static_cast<double>(count) * count;
  }
  return std::abs(squares * cells / total - total - (cells - 1)) / std::sqrt(2 * (cells - 1));
}

TEST_CASE("the default order never changes", "[plan]") {
  CHECK(first(10, {10, 42}) == Indices{8, 4, 6, 9, 0, 3, 2, 1, 5, 7});
  CHECK(first(6, {65, 42}) == Indices{28, 52, 7, 11, 13, 2});
  CHECK(first(6, {60'000, 42}) == Indices{1272, 58875, 9236, 30848, 35035, 52309});
  CHECK(first(4, {100'000'000, 42}) == Indices{14297331, 66551734, 41051891, 19146732});
  CHECK(first(2, {huge, ~0ULL}) == Indices{720805283967478726, 4101573399205658656});
}

TEST_CASE("a permutation holds every index once", "[plan]") {
  const std::int64_t size = GENERATE(1, 2, 3, 63, 64, 65, 127, 128, 129, 4096, 4097, 65535, 65536, 65537);
  auto indices = first(size, {size, 7});
  std::sort(indices.begin(), indices.end());
  Indices all(indices.size());
  std::iota(all.begin(), all.end(), 0);
  CHECK(indices == all);
}

TEST_CASE("filling gives what single positions give", "[plan]") {
  const auto size = GENERATE(std::int64_t{60}, 1031, (1 << 20) + 1, (huge >> 30) + 1, huge - 1, huge);
  const Permutation order(size, 3);
  for (const std::int64_t count : {1, 4, 31, 33, 59}) {
    const auto stride = size / count;
    Indices indices(static_cast<std::size_t>(count));
    order.fill(stride - 1, indices, stride);
    std::int64_t position = -1;
    for (const auto index : indices) {
      REQUIRE(index == order.at(position += stride));
      REQUIRE(index < size);
    }
  }
}

TEST_CASE("every order of a tiny dataset is equally likely", "[plan]") {
  double orders = 1;
  for (int size = 2; size <= 6; ++size) {
    orders *= size;
    std::map<Indices, int> counts;
    for (std::uint64_t key = 0; key < 15'000; ++key) ++counts[first(size, {size, key})];
    CHECK(deviation(counts, orders) < 5);
  }
}

TEST_CASE("pairs of positions are independent at every size", "[plan]") {
  const auto size = GENERATE(std::int64_t{72}, 128, 4104, 1'048'584, 100'000'000, huge / 4 * 3, huge);
  for (const auto other : {std::int64_t{1}, size / 2}) {
    CAPTURE(size, other);
    std::map<std::int64_t, int> high, low;
    for (std::uint64_t key = 0; key < 8000; ++key) {
      const Permutation order(size, key);
      const auto a = order.at(0);
      const auto b = order.at(other);
      ++high[a / (size / 8) * 8 + b / (size / 8)];
      ++low[a % 8 * 8 + b % 8];
    }
    // Two positions never share an index, which shows at the smallest sizes.
    const auto limit = size < 1000 ? 6 : 4;
    CHECK(deviation(high, 64) < limit);
    CHECK(deviation(low, 64) < limit);
  }
}

TEST_CASE("neighbours in one huge order are unrelated", "[plan]") {
  const auto size = GENERATE(std::int64_t{1} << 21, 1'000'000'000, huge);
  const auto indices = first(100'000, {size, 1});
  std::map<std::int64_t, int> pairs;
  for (std::size_t i = 1; i < indices.size(); ++i)
    ++pairs[indices[i - 1] / (size / 32) * 32 + indices[i] / (size / 32)];
  CHECK(deviation(pairs, 1024) < 4);
}

TEST_CASE("odd and even permutations are equally likely", "[plan]") {
  const std::int64_t size = GENERATE(72, 80, 128);
  int odd = 0;
  for (std::uint64_t key = 0; key < 400; ++key) {
    auto indices = first(size, {size, key});
    int swaps = 0;
    for (std::size_t i = 0; i < indices.size(); ++i) {
      for (; indices[i] != static_cast<std::int64_t>(i); ++swaps) std::swap(indices[i], indices[indices[i]]);
    }
    odd += swaps % 2;
  }
  CHECK(std::abs(odd - 200) < 45);
}

TEST_CASE("every bit of the key changes the order", "[plan]") {
  for (int bit = 0; bit < 64; ++bit) CHECK(first(8, {1000, 1ULL << bit}) != first(8, {1000, 0}));
}

TEST_CASE("a permutation refuses what is out of range", "[plan]") {
  CHECK_THROWS_MATCHES(Permutation(0, 1), OptionError, support::Says({"size is 0"}));
  CHECK_THROWS_AS(Permutation(huge + 1, 1), OptionError);
  CHECK_THROWS_MATCHES(Permutation(5, 1).at(5), OptionError, support::Says({"is 5", "0 to 4"}));
  CHECK_THROWS_AS(first(6, {5, 1}), OptionError);
}

}  // namespace permutation_test
