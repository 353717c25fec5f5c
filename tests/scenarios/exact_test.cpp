#include <lockstep/model/detail/modules.hpp>

#include "support/training.hpp"

namespace exact_test {
using namespace lockstep;
using namespace support;

/// Everything that has been seen to make the bits depend on the layout.
struct Awkward : torch::nn::Module {
  Awkward() {
    register_parameter("tied", head->weight);
    strided.set_data(strided.detach().t());
  }

  at::Tensor loss(const at::Tensor& ids) {
    const auto rows = ids.to(torch::kLong) % 7;
    auto x = sparse(rows) + (ids / 10).unsqueeze(1) * constant;
    x = norm(torch::stack({x, x.square()}, 2)).sum(2);
    x = torch::dropout(head(x), 0.25, is_training()).mm(strided) + torch::linear(x, head->weight);
    if (rows[0].item<int>() == 3) x = x * sometimes;
    // Sums hand back one expanded tensor, here to two parameters at once.
    return x.square().mean() + 1e-3 * (twin + other_twin).sum() + wide.square().sum() + complex.abs().sum();
  }

  torch::nn::Embedding sparse =
      register_module("sparse", torch::nn::Embedding(torch::nn::EmbeddingOptions(7, 6).sparse(true)));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(6));
  torch::nn::Linear head =
      register_module("head", torch::nn::Linear(torch::nn::LinearOptions(6, 6).bias(false)));
  at::Tensor strided = register_parameter("strided", torch::randn({6, 6}));
  at::Tensor sometimes = register_parameter("sometimes", torch::randn(6));
  at::Tensor never = register_parameter("never", torch::randn(3));
  at::Tensor empty = register_parameter("empty", torch::randn(0));
  at::Tensor twin = register_parameter("twin", torch::randn(9001));
  at::Tensor other_twin = register_parameter("other_twin", torch::randn(9001));
  at::Tensor wide = register_parameter("wide", torch::randn(5, torch::kDouble));
  at::Tensor complex = register_parameter("complex", torch::randn(3, torch::kComplexFloat));
  at::Tensor constant = register_buffer("constant", torch::full(6, 0.1));
};

/// The ramp and the short last steps give 1, 2, 3, 7 and 13 micro-batches.
const RankProgram train_awkward("train_awkward", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.seed = 3,
                        .batch = BatchSchedule::parse("0:2 4:6 16:13 60:26"),
                        .micro_batch = 2,
                        .length = steps(14),
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments.value("directory", ""),
                                        .every = arguments.contains("directory") ? std::optional(steps(2))
                                                                                 : std::nullopt},
                        .reduction = {.overlap = arguments.value("overlap", true),
                                      .bucket_bytes = arguments.value("bucket_bytes", 20'000)}}));
  Awkward model;
  model.to(group.device());
  auto real = model.parameters();
  std::erase_if(real, [](const auto& parameter) { return parameter.is_complex(); });
  FusedAdamW optimizer(real, 0.01);
  torch::optim::SGD complex_optimizer({model.complex}, 0.01);
  run.attach("model", model, {optimizer, complex_optimizer}, cosine({.warmup = updates(3)}),
             {.max_grad_norm = 1.0});

  Json seen;
  for (auto& step : run.steps(numbers(45))) {
    if (step.number() == arguments.value("die_at", 0)) group.barrier();  // All have ended the step before.
    for (auto& ids : step) {
      if (step.number() == arguments.value("die_at", 0) && group.rank() + 1 == group.size())
        std::raise(SIGKILL);
      if (step.micro_batch_index() == 5) continue;
      const auto loss = model.loss(ids);
      step.backward_mean(loss, ids.size(0));
      step.add_mean("root", loss.sqrt(), ids.size(0));
    }
    const auto result = step.update();
    seen["steps"].push_back({result.loss, result.grad_norm, result.metrics["root"]});
  }
  seen["digest"] = weights_digest(model);
  for (const auto& [name, tensor] : lockstep::detail::unique_weights(model))
    seen["checksums"][name] = lockstep::detail::checksum_of(tensor);
  seen["constant"] = model.constant.eq(0.1F).all().item<bool>();
  seen["batches tracked"] = model.norm->num_batches_tracked.item<int>();
  return seen;
});

/// Each trap has a tensor of its own, so a failure names the trap, and the first step that differs.
void check_same(const Json& found, const Json& expected) {
  for (const auto& [name, checksum] : expected["checksums"].items()) {
    CAPTURE(name);
    CHECK(found["checksums"][name] == checksum);
  }
  for (std::size_t step = 0; step < expected["steps"].size(); ++step) {
    CAPTURE(step);
    REQUIRE(found["steps"].at(step) == expected["steps"][step]);
  }
  CHECK(found == expected);
}

TEST_CASE("weights, losses and metrics have the same bits on any number of ranks", "[train][device]") {
  const auto alone = train_awkward.run(1)[0];
  CHECK(alone["constant"] == true);
  CHECK(alone["batches tracked"] == 14);
  for (const int ranks : {2, 3, 4, 5, 8}) {
    CAPTURE(ranks);
    check_same(agreed(train_awkward.run(ranks)), alone);
  }
  check_same(agreed(train_awkward.run(3, {{"overlap", false}, {"bucket_bytes", 1 << 20}})), alone);
  check_same(agreed(train_awkward.run(2, {{"bucket_bytes", 1 << 20}})), alone);
}

TEST_CASE("a BatchNorm network that is killed and resumed on other layouts ends with the same bits",
          "[run][device][extra]") {
  const TempDir folder;
  for (const auto& [ranks, die_at] : {std::pair{3, 4}, {1, 7}, {4, 12}}) {
    const Json arguments{{"directory", folder / "checkpoints"}, {"die_at", die_at}};
    CHECK(run(train_awkward.command(ranks, arguments, folder / "results")).status != 0);
  }
  const auto resumed = agreed(train_awkward.run(2, {{"directory", folder / "checkpoints"}}));
  CHECK(resumed["steps"].size() == 3);
  CHECK(resumed["digest"] == train_awkward.run(1)[0]["digest"]);
}

const RankProgram signed_zero("signed_zero", [](Group& group, const Json&) {
  Run run(group, quiet({.batch = 3, .micro_batch = 1, .length = steps(1), .full_determinism = true}));
  OneWeight model(group.device());
  auto other = model.register_parameter("other", torch::ones({}, group.device()));
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  Json negative;
  for (auto& step : run.steps()) {
    for (auto& positions : step) step.backward_sum(positions.first == 1 ? model.weight * -0.0 : other * 1, 1);
    step.reduce();
    negative = model.weight.grad().signbit().item<bool>();
    step.update();
  }
  return negative;
});

TEST_CASE("a micro-batch that does not use a parameter leaves the sign of a zero alone", "[train][device]") {
  CHECK(agreed(signed_zero.run(GENERATE(1, 3))) == true);
}

/// One step of two micro-batches on one process, stopped between reduce and update.
void reduce_once(torch::nn::Module& model, const std::function<at::Tensor()>& loss,
                 const std::function<void(const UpdateResult&)>& inspect, ReductionOptions reduction = {}) {
  Run run(Group::single(device()), quiet({.batch = 2,
                                          .micro_batch = 1,
                                          .length = steps(1),
                                          .full_determinism = true,
                                          .reduction = reduction}));
  torch::optim::SGD optimizer(model.parameters(), 0.0);
  run.attach("model", model, optimizer);
  for (auto& step : run.steps()) {
    for ([[maybe_unused]] auto& positions : step) step.backward_sum(loss(), 1);
    inspect(step.reduce());
    step.update();
  }
}

TEST_CASE("shared, sparse, tied and strided gradients come out once, and laid out as their parameters",
          "[train][device]") {
  Awkward model;
  model.to(device());
  const auto row = torch::full(1, 2, torch::TensorOptions(device()).dtype(torch::kLong));
  reduce_once(
      model,
      [&] {
        return (model.twin + model.other_twin).sum() + model.sparse(row).sum() + model.head->weight.sum() +
               model.strided.sum();
      },
      [&](const UpdateResult& result) {
        CHECK(model.twin.grad().eq(1).all().item<bool>());
        CHECK(model.other_twin.grad().eq(1).all().item<bool>());
        CHECK(values_of(model.sparse->weight.grad().to_dense().sum(1)) ==
              std::vector<double>{0, 0, 6, 0, 0, 0, 0});
        CHECK(model.strided.grad().strides() == c10::IntArrayRef{1, 6});
        CHECK_FALSE(model.never.grad().defined());
        CHECK(result.grad_norm == Catch::Approx(std::sqrt(2 * 9001 + 6 + 36 + 36)));
      });
}

TEST_CASE("the norm of fifty million gradients is right to six digits", "[train][device]") {
  torch::nn::Module model;
  const auto weights = model.register_parameter("weights", torch::zeros(50'000'000, device()));
  reduce_once(
      model, [&] { return weights.sum() * 0.1F; },
      [](const UpdateResult& result) {
        CHECK(result.grad_norm == Catch::Approx(0.1 * std::sqrt(5e7)).epsilon(2e-6));
      });
}

/// Recomputes its forward in backward, as activation checkpointing does.
struct Recompute : torch::autograd::Function<Recompute> {
  static at::Tensor forward(torch::autograd::AutogradContext* context, const at::Tensor& input,
                            OneWeight* model) {
    context->saved_data["weight"] = model->weight;
    return input * model->weight;
  }
  static torch::autograd::tensor_list backward(torch::autograd::AutogradContext* context,
                                               torch::autograd::tensor_list gradients) {
    const torch::AutoGradMode enable(true);
    (context->saved_data["weight"].toTensor() * 1).backward(gradients[0]);
    return {gradients[0], {}};
  }
};

TEST_CASE("a backward inside a backward works without overlap, and says so with it", "[train][device]") {
  OneWeight model(device());
  const auto loss = [&] { return Recompute::apply(model.weight * 1, &model); };
  const auto inspect = [&](const UpdateResult&) { CHECK(model.weight.grad().item<double>() == 2); };
  reduce_once(model, loss, inspect, {.overlap = false});
  CHECK_THROWS_MATCHES(reduce_once(model, loss, inspect), UsageError, Says({"reduction.overlap"}));
}

TEST_CASE("each micro-batch starts from the step's buffers, and a skipped update restores them",
          "[train][device]") {
  Run run(Group::single(device()), quiet({.batch = 3, .micro_batch = 1, .length = steps(3)}));
  OneWeight model(device());
  auto counter = model.register_buffer("counter", torch::zeros({}, device()));
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  std::vector<int> seen;
  for (auto& step : run.steps()) {
    for (auto& positions : step) {
      seen.push_back(counter.item<int>());
      counter += positions.first + 1;
      step.backward_sum(model.weight * 1, 1);
    }
    if (step.number() == 2) step.skip_update();
    step.update();
  }
  CHECK(seen == std::vector{0, 0, 0, 2, 2, 2, 2, 2, 2});
  CHECK(counter.item<int>() == 2 + 8);
}

TEST_CASE("a loss summed over many tokens does not overflow fp16, and autocast sees each update",
          "[train][device]") {
  constexpr int tokens_per_sample = 512;
  Run run(Group::single(device()), quiet({.batch = 4,
                                          .micro_batch = 2,
                                          .length = steps(30),
                                          .tokens_per_sample = tokens_per_sample,
                                          .precision = Precision::fp16}));
  OneWeight model(device());
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  run.attach("model", model, optimizer);
  const auto inputs = torch::full({2 * tokens_per_sample, 1}, 0.5, device());
  UpdateResult last;
  for (auto& step : run.steps()) {
    for ([[maybe_unused]] auto& positions : step) {
      const auto outputs = torch::linear(inputs, model.weight.view({1, 1}));
      REQUIRE(outputs.scalar_type() == torch::kHalf);
      step.backward_sum(outputs.to(torch::kFloat).square().sum(), inputs.size(0));
    }
    last = step.update();
    REQUIRE(last.applied());
  }
  CHECK(last.loss < 1e-6);
}

}  // namespace exact_test
