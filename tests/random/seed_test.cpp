#include <lockstep/random/detail/generators.hpp>
#include <lockstep/random/determinism.hpp>
#include <lockstep/random/seed.hpp>

#include <fmt/ranges.h>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace seed_test {
using namespace lockstep;
using support::Says;

torch::Tensor draw() { return torch::cat({torch::randn(3), torch::rand(5, support::device()).cpu()}); }

TEST_CASE("set_seed is manual_seed for small seeds, and all 64 bits count", "[random][device]") {
  torch::manual_seed(7);
  const auto seven = draw();
  set_seed(7);
  CHECK(draw().equal(seven));
  for (const int bit : {32, 47, 63}) {
    set_seed(7 + (1ULL << bit));
    const auto high = draw();
    CHECK(!high.slice(0, 0, 3).equal(seven.slice(0, 0, 3)));
    set_seed(7 + (1ULL << bit));
    CHECK(draw().equal(high));
  }
}

TEST_CASE("a sample's generator depends on its seed and position alone", "[random]") {
  const auto before = generator_state();
  const auto number = [](std::uint64_t seed, std::int64_t position) {
    return torch::randint(std::int64_t{1} << 62, {1}, seed_worker(seed, position), torch::kLong)
        .item<std::int64_t>();
  };
  CHECK(number(1, 0) == number(1, 0));
  CHECK(std::set{number(1, 0), number(0, 1), number(1 + (1ULL << 63), 0), number(1, std::int64_t{1} << 32)}
            .size() == 4);
  CHECK(generator_state() == before);
  const auto many = torch::rand({100'000}, seed_worker(0, 0));
  CHECK(std::abs(many.mean().item<double>() - 0.5) < 0.005);
}

TEST_CASE("re-keying forgets everything that was drawn before", "[random][device]") {
  lockstep::detail::rekey_default_generators(5, support::device());
  const auto first = draw();  // An odd number of normals leaves one cached.
  lockstep::detail::rekey_default_generators(5, support::device());
  CHECK(draw().equal(first));
  lockstep::detail::rekey_default_generators(5 + (1ULL << 40), support::device());
  CHECK(!draw().equal(first));
}

TEST_CASE("generator state is saved and restored", "[random][device]") {
  set_seed(~0ULL);
  const auto unused = generator_state(support::device());
  const auto first = draw();
  auto used = generator_state(support::device());
  const auto second = draw();
  restore_generator_state(unused);
  CHECK(draw().equal(first));
  set_seed(1);
  restore_generator_state(used);
  CHECK(draw().equal(second));
  used.cpu.pop_back();
  CHECK_THROWS_MATCHES(restore_generator_state(used), OptionError, Says({"hexadecimal"}));
}

}  // namespace seed_test
