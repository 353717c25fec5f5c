#include <lockstep/report/reporter.hpp>
#include <lockstep/train/autocast.hpp>
#include <lockstep/train/fit_micro_batch.hpp>
#include <lockstep/train/fused_adamw.hpp>
#include <lockstep/train/unscale_gradients.hpp>

#include <ATen/autocast_mode.h>

#include "support/errors.hpp"
#include "support/files.hpp"
#include "support/ranks.hpp"

namespace fit_micro_batch_test {
using namespace lockstep;
using support::Json;
using support::Says;
using Sizes = std::vector<std::int64_t>;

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

TEST_CASE("fitting a micro-batch into memory", "[train]") {
  const auto group = Group::single();
  torch::nn::Linear model(4, 1);

  const auto micro_batch = fit_micro_batch(group, 64, [&](std::int64_t size) {
    model->zero_grad();
    model(torch::zeros({size, 4}, group.device())).sum().backward();
  });
  model->zero_grad();
  CHECK(micro_batch == 64);
}

}  // namespace fit_micro_batch_test
