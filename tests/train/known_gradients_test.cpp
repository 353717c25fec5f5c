#include <lockstep/train/detail/known_gradients.hpp>

#include "support/training.hpp"

#include <sys/resource.h>

namespace known_gradients_test {
using namespace lockstep;
using namespace support;

/// The first weight is longer than two of the blocks that are scaled at a time.
struct Weights : torch::nn::Module {
  at::Tensor large = register_parameter("large", torch::zeros({3, 50'001}));
  at::Tensor small = register_parameter("small", torch::zeros(5));
};

struct Counter : torch::autograd::PostAccumulateGradHook {
  explicit Counter(double& total) : total(total) {}
  void operator()(const at::Tensor& parameter) override { total += parameter.grad().sum().item<double>(); }
  double& total;
};

const RankProgram training("known gradients", [](Group& group, const Json& job) {
  Run run(group, quiet({.batch = 21,
                        .micro_batch = 3,
                        .length = steps(2),
                        .full_determinism = true,
                        .reduction = {.overlap = job.value("overlap", true), .bucket_bytes = 100'000}}));
  Weights model;
  model.to(group.device());
  double seen = 0;
  if (job.value("counter", false))
    torch::autograd::impl::set_post_acc_grad_hooks(model.large, std::make_unique<Counter>(seen));
  // A hook sends the gradients through autograd's engine.
  if (job.value("engine", false)) model.small.register_hook([](const at::Tensor&) {});
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  run.attach("model", model, optimizer);
  for (auto& step : run.steps()) {
    for (auto& positions : step) {
      auto loss = torch::ones({}, group.device());
      lockstep::detail::KnownGradients::attach(
          loss, model.parameters(), {torch::randn_like(model.large), torch::randn_like(model.small)}, "");
      step.backward_mean(loss, positions.size);
    }
    step.update();
  }
  return Json{weights_digest(model), seen};
});

TEST_CASE("a known gradient that is scaled as it is added has autograd's bits, on any layout",
          "[train][device]") {
  const auto expected = training.run(1, {{"engine", true}})[0];
  CHECK(training.run(1)[0] == expected);
  CHECK(agreed(training.run(2, {{"overlap", false}})) == expected);
  CHECK(agreed(training.run(3)) == expected);
  const auto counted = training.run(1, {{"counter", true}})[0];
  CHECK(counted == training.run(1, {{"counter", true}, {"engine", true}})[0]);
  CHECK(counted[1] != 0);
}

/// The gradient is larger than any block that glibc would otherwise keep.
const MainProgram faulting("page faults", [](int argc, char** argv, const Json&) {
  return launch(argc, argv, {.device = DeviceChoice::cpu}, [](Group& group) {
    Run run(group, quiet({.batch = 2, .micro_batch = 1, .length = steps(24), .threads = 1}));
    torch::nn::Linear model(3000, 3000);
    FusedAdamW optimizer(model->parameters(), 0.01);
    run.attach("model", model, optimizer);
    std::vector<std::int64_t> faults;
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& positions : step)
        step.backward_mean(model(torch::ones({1, 3000})).sum(), 1);
      step.update();
      rusage usage{};
      ::getrusage(RUSAGE_SELF, &usage);
      faults.push_back(usage.ru_minflt);
    }
    std::adjacent_difference(faults.begin(), faults.end(), faults.begin());
    std::ranges::sort(faults);
    fmt::print("median {}\n", faults[faults.size() / 2]);
  });
});

TEST_CASE("a steady step takes no page faults for its gradients", "[train]") {
  const auto output = run_ok(faulting.command());
  CHECK(std::stoi(output.substr(output.rfind("median ") + 7)) < 10);
}

}  // namespace known_gradients_test
