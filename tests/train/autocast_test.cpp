#include <lockstep/train/autocast.hpp>
#include <lockstep/train/fit_micro_batch.hpp>
#include <lockstep/train/unscale_gradients.hpp>

#include <ATen/autocast_mode.h>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace autocast_test {
using namespace lockstep;
using support::Json;
using support::Says;
using Sizes = std::vector<std::int64_t>;

at::ScalarType product_type() {
  const auto matrix = torch::ones({2, 2}, support::device());
  return matrix.mm(matrix).scalar_type();
}

TEST_CASE("autocast scopes nest, and put back what they found", "[train][device]") {
  const auto device = support::device();
  const auto type_before = at::autocast::get_autocast_dtype(device.type());
  {
    const Autocast outer(device, Precision::bf16);
    for (const auto& [precision, type] :
         {std::pair{Precision::fp16, at::kHalf}, {Precision::fp32, at::kFloat}}) {
      const Autocast inner(device, precision);
      CHECK(product_type() == type);
    }
    CHECK(product_type() == at::kBFloat16);
  }
  CHECK(product_type() == at::kFloat);
  CHECK(at::autocast::get_autocast_dtype(device.type()) == type_before);
  CHECK(at::autocast::is_autocast_cache_enabled());
}

TEST_CASE("a forward pass under autocast never sees the weights from before an update", "[train][device]") {
  const auto device = support::device();
  const auto weight = torch::ones({1, 1}, device).requires_grad_();
  const auto forward = [&] { return torch::linear(torch::ones({1, 1}, device), weight); };
  for (int update = 1; update <= 4; ++update) {
    const Autocast autocast(device, update < 3 ? Precision::bf16 : Precision::fp16, WeightCache::on);
    CHECK(forward().item<int>() == update);
    weight.detach().add_(1);
  }

  // Without the cache, that holds within one scope too, as does a pass with gradients after one without.
  const Autocast autocast(device, Precision::bf16);
  {
    const torch::NoGradGuard no_grad;
    forward();
  }
  weight.detach().add_(1);
  CHECK(forward().item<int>() == 6);
  CHECK(forward().requires_grad());
}

}  // namespace autocast_test
