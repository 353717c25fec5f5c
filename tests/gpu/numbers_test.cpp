// A GPU must give what a CPU gives.
#include "gpu/streams.hpp"
#include "support/jobs.hpp"
#include "support/training.hpp"

namespace gpu_numbers_test {
using namespace lockstep;
using namespace support;

double train_on(c10::Device device, const std::filesystem::path& directory, std::int64_t last_step) {
  Run run(Group::single(device), quiet({.batch = 8,
                                        .micro_batch = 4,
                                        .length = steps(10),
                                        .checkpoints = {.directory = directory, .background = true},
                                        .stop = {.after_steps = last_step}}));
  OneWeight model(device);
  FusedAdamW optimizer(model.parameters(), 0.05);
  run.attach("model", model, optimizer, cosine());
  for (auto& step : run.steps(numbers(40))) {
    for (auto& ids : step) step.backward_mean((model.weight * ids).square().mean(), ids.size(0));
    step.update();
  }
  return model.weight.item<double>();
}

TEST_CASE("a run moves from a CPU to a GPU and back", "[gpu][one-gpu]") {
  const TempDir folder;
  train_on(torch::kCPU, folder.path(), 3);
  train_on(device(), folder.path(), 7);
  CHECK(train_on(torch::kCPU, folder.path(), 10) ==
        Catch::Approx(train_on(torch::kCPU, {}, 10)).epsilon(1e-4));
}

/// Micro-batch i reaches parameter i alone, and the odd ones have no weight, and a loss that is NaN.
const RankProgram zero_weights("zero weights on the device", [](Group& group, const Json& job) {
  torch::nn::ParameterList model;
  for (int index = 0; index < 4; ++index) model->append(torch::ones({3}, group.device()).requires_grad_());
  DataParallel parallel(group, model, {.full_determinism = job["exact"]});
  for (const auto index : parallel.begin_step(0, 4)) {
    const bool counts = index % 2 == 0;
    parallel.backward_mean(model[index].sum() * (counts ? 1 : NAN), torch::full({}, counts, group.device()));
  }
  parallel.reduce();
  Json gradients;
  for (const auto& parameter : model->parameters())
    gradients.push_back(parameter.grad().defined() ? Json(values_of(parameter.grad())[0]) : Json());
  return gradients;
});

TEST_CASE("a parameter that only weightless micro-batches reach gets no gradient", "[gpu]") {
  const auto [ranks, exact] = GENERATE(table<int, bool>({{1, false}, {1, true}, {3, true}}));
  CHECK(agreed(zero_weights.run(ranks, {{"exact", exact}})) == Json{0.5, nullptr, 0.5, nullptr});
}

const RankProgram two_streams("a model on two streams", [](Group& group, const Json&) {
  torch::nn::ParameterList model;
  for (int index = 0; index < 2; ++index) model->append(torch::ones({64}, group.device()).requires_grad_());
  DataParallel parallel(group, model, {.reduction = {.bucket_bytes = 128}});
  const auto main = current_stream(group.device()), side = side_stream(group.device());
  Json gradients;
  for (int step = 0; step < 3; ++step) {
    for ([[maybe_unused]] const auto index : parallel.begin_step(step, 4)) {
      order(main, side);
      at::Tensor on_side;
      {
        const c10::StreamGuard guard(side);
        on_side = (model[1] * 3).sum();
      }
      const auto on_main = (model[0] * 2).sum();
      order(side, main);
      on_side.record_stream(main);
      parallel.backward_mean(on_main + on_side, 1);
    }
    parallel.reduce();
    gradients = {values_of(model[0].grad())[63], values_of(model[1].grad())[63]};
  }
  return gradients;
});

TEST_CASE("a model may compute on several streams", "[gpu]") {
  CHECK(agreed(two_streams.run(2)) == Json{2, 3});
}

const MainProgram exact_run("exact run", [](int argc, char** argv, const Json&) {
  return launch(argc, argv, {.device = DeviceChoice::cpu},
                [](Group& group) { const Run run(group, {.micro_batch = 1, .full_determinism = true}); });
});

// A CPU with other instructions stands for a GPU of another model.
TEST_CASE("full determinism warns of ranks on unlike devices", "[gpu]") {
  const auto port = free_port();
  auto plain = slurm_task(1, 2, port);
  plain.environment["ATEN_CPU_CAPABILITY"] = "default";
  Process other(exact_run.command(), plain);
  const auto output = run_ok(exact_run.command(), slurm_task(0, 2, port));
  CHECK(other.wait().status == 0);
  const bool alike = at::get_cpu_capability() == "DEFAULT" || at::get_cpu_capability() == "NO AVX";
  CHECK((output.find("unlike devices") == std::string::npos) == alike);
}

TEST_CASE("bf16 gradients are unscaled on a GPU", "[gpu]") {
  const auto weight = torch::ones({2}, torch::device(device()).dtype(torch::kBFloat16)).requires_grad_();
  torch::optim::SGD optimizer({weight}, 1);
  const LossScaler scaler({.initial_scale = 4});
  weight.mutable_grad() = torch::full_like(weight, 12);
  CHECK_FALSE(unscale_gradients(optimizer, scaler, Group::single(device())));
  CHECK(values_of(weight.grad()) == std::vector{3.0, 3.0});
  weight.mutable_grad().fill_(INFINITY);
  CHECK(unscale_gradients(optimizer, scaler, Group::single(device())));
}

}  // namespace gpu_numbers_test
