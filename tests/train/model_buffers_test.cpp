#include <lockstep/train/average.hpp>

#include "support/toy.hpp"

namespace model_buffers_test {
using namespace lockstep;
using namespace support;

/// Trains for `count` steps of 8 micro-batches of 8, and returns what the run said.
std::string train(
    const Group& group, const ModelRef& model, std::int64_t count, const std::function<void()>& in_forward,
    const std::function<void()>& before_update = [] {}) {
  return told_by([&] {
    Run run(group, quiet({.batch = 64, .micro_batch = 8, .length = steps(count), .full_determinism = true}));
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    run.attach("model", model, optimizer);
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step) {
        in_forward();
        step.backward_mean(model->parameters()[0].sum(), 1);
      }
      before_update();
      step.update();
    }
  });
}

const RankProgram counts("buffer counts", [](Group& group, const Json&) {
  OneWeight model(group.device());
  auto tokens =
      model.register_buffer("tokens", torch::zeros({2}, at::TensorOptions(group.device()).dtype(at::kLong)));
  auto load = model.register_buffer("load", torch::zeros({}, group.device()));
  auto by_hand = model.register_buffer("by_hand", torch::zeros({}, group.device()));
  const auto told = train(
      group, ModelRef(model, {.summed = {"tokens", "load"}}), 12,
      [&] {
        tokens += 8;
        load += torch::rand({}, group.device());
      },
      [&] {
        by_hand += 0.1;
        tokens[1] += 1;
      });
  return Json{values_of(tokens), by_hand.item<double>(), load.item<double>(), told};
});

TEST_CASE("a summed buffer holds all micro-batches, and a change before the update is kept",
          "[run][device]") {
  const auto alone = agreed(counts.run(1));
  CHECK(alone[0] == Json{12 * 64, 12 * 65});
  CHECK(alone[1].get<double>() == Catch::Approx(1.2));
  CHECK(alone[3].get<std::string>().empty());
  CHECK(agreed(counts.run(3)) == alone);
}

TEST_CASE("a buffer that both forward and the program change is refused", "[run]") {
  OneWeight model(torch::kCPU);
  const auto buffer = model.register_buffer("both", torch::zeros({}));
  const auto add = [&] { buffer.data().add_(1); };
  CHECK_THROWS_MATCHES(train(Group::single(), model, 2, add, add), UsageError,
                       Says({"buffer both", "after the update"}));
}

TEST_CASE("a buffer that is declared constant is not written, and must be constant", "[run]") {
  OneWeight model(torch::kCPU);
  auto norm = model.register_module("norm", torch::nn::BatchNorm1d(2));
  auto mask = model.register_buffer("mask", torch::ones({2048, 1024}));
  const auto with = [&](const std::string& constant, const std::function<void()>& in_forward) {
    return train(Group::single(), ModelRef(model, {.constant = {constant}}), 2, in_forward);
  };
  const auto version = mask._version();
  CHECK(with("mask", [] {}).empty());
  CHECK(mask._version() <= version + 1);  // Nothing but the first broadcast writes to it.
  CHECK_THROWS_MATCHES(with("mask", [&] { mask += 1; }), UsageError, Says({"mask", "declared constant"}));
  CHECK_THROWS_MATCHES(with("running_mean", [&] { norm->forward(torch::rand({4, 2})); }), UsageError,
                       Says({"norm.running_mean"}));
  CHECK_THROWS_MATCHES(with("ask", [] {}), OptionError, Says({"no buffer 'ask'", "mask"}));
}

}  // namespace model_buffers_test
