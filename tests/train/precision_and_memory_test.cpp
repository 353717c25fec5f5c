#include <lockstep/train/autocast.hpp>
#include <lockstep/train/fit_micro_batch.hpp>
#include <lockstep/train/unscale_gradients.hpp>

#include <ATen/autocast_mode.h>

#include "support/errors.hpp"
#include "support/ranks.hpp"

namespace precision_and_memory_test {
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

TEST_CASE("loss scaling keeps a gradient that fp16 alone would lose", "[train][device]") {
  const auto group = Group::single(support::device());
  const auto gradient_with = [&](double scale) {
    const auto weight = torch::ones({1, 1}, group.device()).requires_grad_();
    torch::optim::SGD optimizer({weight}, 0.1);
    const LossScaler scaler({.initial_scale = scale});
    const auto loss = [&] {
      const Autocast autocast(group.device(), Precision::fp16);
      return torch::linear(torch::ones_like(weight), weight).to(at::kFloat).sum() * 0x1p-30;
    }();
    (loss * scaler.scale()).backward();
    CHECK_FALSE(unscale_gradients(optimizer, scaler, group));
    return weight.grad().item<double>();
  };
  CHECK(gradient_with(1) == 0);
  CHECK(gradient_with(65536) == 0x1p-30);
}

TEST_CASE("unscaling treats tied, sparse, missing and fp16 gradients rightly", "[train][device]") {
  const auto group = Group::single(support::device());
  const auto ones = [&] { return torch::ones({2, 1}, group.device()).requires_grad_(); };
  const auto tied = ones(), table = ones(), unused = ones();
  torch::optim::SGD first({tied, unused}, 0.1), second({table, tied}, 0.1);
  const LossScaler scaler({.initial_scale = 4});
  const auto look_up_twice = [&](double scale) {
    const auto rows = torch::zeros({2}, torch::dtype(at::kLong).device(group.device()));
    (torch::embedding(table, rows, -1, false, /*sparse=*/true) * scale).sum().backward();
  };
  (tied.sum() * 4).backward();
  look_up_twice(4);
  CHECK_FALSE(unscale_gradients({first, second}, scaler, group));
  CHECK(tied.grad().equal(ones()));
  CHECK(table.grad().to_dense()[0].item<float>() == 2);
  CHECK_FALSE(unused.grad().defined());

  second.zero_grad();
  look_up_twice(3e38);
  CHECK(unscale_gradients(second, scaler, group));

  const auto half = ones().detach().to(at::kHalf).requires_grad_();
  half.sum().backward();
  torch::optim::SGD third({half}, 0.1);
  CHECK_THROWS_MATCHES(unscale_gradients(third, scaler, group), OptionError, Says({"fp16", "fp32"}));
}

void run_out_of_memory(c10::Device device) { static_cast<void>(torch::empty({1LL << 55}, device)); }

TEST_CASE("fitting memory halves until the trial fits, and leaves the generators alone", "[train][device]") {
  const auto group = Group::single(support::device());
  torch::manual_seed(1);
  const auto expected = torch::rand({4}, group.device());
  torch::manual_seed(1);
  Sizes tried;
  const auto size = fit_micro_batch(group, 50, [&](std::int64_t candidate) {
    tried.push_back(candidate);
    static_cast<void>(torch::rand({candidate}, group.device()));
    if (candidate == 50) throw std::bad_alloc();
    if (candidate == 25) C10_THROW_ERROR(OutOfMemoryError, "none left");
    if (candidate == 12) throw torch::data::WorkerException(std::make_exception_ptr(std::bad_alloc()));
    if (candidate > 3) run_out_of_memory(group.device());
  });
  CHECK(size == 3);
  CHECK(tried == Sizes{50, 25, 12, 6, 3});
  CHECK(torch::rand({4}, group.device()).equal(expected));
}

TEST_CASE("fitting memory hides no other error, and says when nothing fits", "[train][device]") {
  const auto group = Group::single(support::device());
  CHECK_THROWS_AS(fit_micro_batch(group, 8, [](std::int64_t size) { torch::ones({3}).view({size}); }),
                  c10::Error);
  CHECK_THROWS_MATCHES(fit_micro_batch(group, 8, [&](std::int64_t) { run_out_of_memory(group.device()); }),
                       OptionError, Says({"micro-batch of 1", "smaller model"}));
  CHECK_THROWS_MATCHES(fit_micro_batch(group, 0, [](std::int64_t) {}), OptionError, Says({"largest is 0"}));
}

Json overflow_on_one_rank(const Group& group) {
  const auto weight = torch::zeros({1}, group.device()).requires_grad_();
  torch::optim::SGD optimizer({weight}, 1);
  LossScaler scaler({.initial_scale = 8, .min_scale = 2});
  Json seen;
  try {
    for (const int overflowing_rank : {-1, 1, -1, 0, 1}) {
      optimizer.zero_grad();
      (weight.sum() * (group.rank() == overflowing_rank ? HUGE_VAL : scaler.scale())).backward();
      const bool overflowed = unscale_gradients(optimizer, scaler, group);
      if (!overflowed) optimizer.step();
      scaler.update(overflowed);
      seen.push_back({scaler.scale(), weight.item<double>()});
    }
  } catch (const NumericError&) {
    seen.push_back("floor");
  }
  return seen;
}

Json fit_unequal_ranks(const Group& group) {
  Json seen;
  seen["size"] = fit_micro_batch(group, 64 << group.rank(), [&](std::int64_t size) {
    seen["tried"].push_back(size);
    if (size > (group.rank() == 1 ? 10 : 40)) run_out_of_memory(group.device());
  });
  try {
    static_cast<void>(fit_micro_batch(group, 64, [&](std::int64_t) {
      if (group.rank() == 1) throw std::logic_error("a bug");
    }));
  } catch (const std::exception& error) {
    seen["error"] = error.what();
  }
  return seen;
}

const support::RankProgram unequal_ranks("unequal overflow and memory", [](Group& group, const Json&) {
  return Json{{"overflow", overflow_on_one_rank(group)}, {"fit", fit_unequal_ranks(group)}};
});

TEST_CASE("all ranks skip when one overflows, and shrink when one runs out of memory", "[train][device]") {
  const auto results = unequal_ranks.run(2);
  for (const auto& result : results) {
    CHECK(result["overflow"] == Json::parse(R"([[8, -1], [4, -1], [4, -2], [2, -2], "floor"])"));
    CHECK(result["fit"]["tried"] == Sizes{64, 32, 16, 8});
    CHECK(result["fit"]["size"] == 8);
  }
  CHECK_THAT(results[0]["fit"]["error"].get<std::string>(), Says({"size 64", "another rank"}));
  CHECK(results[1]["fit"]["error"] == "a bug");
}

}  // namespace precision_and_memory_test
