#include "support/training.hpp"

namespace recompute_test {
using namespace lockstep;
using namespace support;

/// Uses its input and a weight twice each, and a buffer that it changes.
struct BlockImpl : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) {
    calls += 1;
    const auto mixed = norm(layer(x).to(at::kFloat)) * calls.clone();
    return x * torch::sigmoid(x) + layer(torch::dropout(mixed.relu(), 0.3, true));
  }
  torch::nn::Linear layer = register_module("layer", torch::nn::Linear(6, 6));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(6));
  at::Tensor calls = register_buffer("calls", torch::zeros({}));
};
TORCH_MODULE(Block);

at::Tensor through(Block block, const at::Tensor& x, bool recomputing) {
  if (!recomputing) return block(x);
  return lockstep::recompute(block, [block](const at::Tensor& input) mutable { return block(input); }, x);
}

/// The first call's input needs no gradient, the first block is shared, and the last two calls are nested in
/// one.
const RankProgram training("recompute", [](Group& group, const Json& arguments) {
  const bool on = arguments["recompute"];
  Run run(group, quiet({.batch = 9,
                        .micro_batch = 3,
                        .length = steps(5),
                        .precision = arguments["bf16"] ? Precision::bf16 : Precision::fp32,
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments.value("directory", "")},
                        .stop = {.after_steps = arguments.value("stop", 5)},
                        .reduction = {.bucket_bytes = 64}}));
  Block shared, other;
  torch::nn::ModuleList model(shared, other);
  model->to(group.device());
  torch::optim::AdamW optimizer(model->parameters(), 0.01);
  run.attach("model", model, optimizer);
  const auto pair = [&](const at::Tensor& x) { return through(shared, through(other, x, on), on); };
  for (auto& step : run.steps(numbers(12))) {
    for (auto& ids : step) {
      const auto x = through(shared, ids.outer(torch::arange(1., 7., group.device())).sin(), on);
      const auto y = on ? recompute(model, pair, x) : pair(x);
      step.backward_mean((y + x + torch::rand_like(x)).square().mean(), 3);
    }
    step.update();
  }
  return Json(weights_digest(model));
});

TEST_CASE("recomputing changes no bit, on any layout and across a resume", "[train][device][slow][extra]") {
  const bool bf16 = GENERATE(false, true);
  const TempDir folder;
  training.run(2, {{"recompute", true}, {"bf16", bf16}, {"directory", folder.path()}, {"stop", 3}});
  CHECK(agreed(training.run(3, {{"recompute", true}, {"bf16", bf16}, {"directory", folder.path()}})) ==
        training.run(1, {{"recompute", false}, {"bf16", bf16}})[0]);
}

TEST_CASE("recomputing frees what forward made, and serves a second backward", "[train]") {
  torch::nn::Linear layer(2, 2);
  std::vector<c10::weak_intrusive_ptr<c10::StorageImpl>> hidden;
  const auto function = [&](const at::Tensor& x, double factor) {
    const auto inner = layer(x).tanh();
    hidden.push_back(inner.storage().getWeakStorageImpl());
    return (inner * factor).square().sum();
  };
  const auto loss = recompute(layer, function, torch::ones(2), 2.0);
  CHECK(hidden.at(0).expired());
  loss.backward({}, /*retain_graph=*/true);
  const auto once = layer->weight.grad().clone();
  loss.backward();
  CHECK(layer->weight.grad().equal(2 * once));
  CHECK(hidden.size() == 3);
  CHECK(std::ranges::all_of(hidden, [](const auto& each) { return each.expired(); }));
}

TEST_CASE("a call that cannot be repeated is an error, which leaves the generator and the buffers alone",
          "[train]") {
  Block block;
  const auto x = torch::randn({3, 6});
  CHECK_THROWS_MATCHES(recompute(
                           block, [](const at::Tensor& input) { return input.relu_(); }, x),
                       UsageError, Says({"changed in place"}));
  const auto changed_later = through(block, x, true).sum();
  x.add_(1);
  CHECK_THROWS_MATCHES(changed_later.backward(), UsageError, Says({"changed in place"}));

  int calls = 0;
  const auto fickle =
      recompute(
          block, [&](const at::Tensor& input) { return ++calls == 1 ? block(input) : block(input).exp(); }, x)
          .sum();
  const auto generators = generator_state();
  const auto digest = weights_digest(block);
  CHECK_THROWS_MATCHES(fickle.backward(), UsageError, Says({"same path"}));
  CHECK((generator_state() == generators));
  CHECK(weights_digest(block) == digest);
}

}  // namespace recompute_test
