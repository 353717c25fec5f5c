#include <lockstep/comm/detail/collectives.hpp>
#include <lockstep/train/data_parallel.hpp>

#include "support/toy.hpp"

namespace trainer_test {
using namespace lockstep;
using namespace support;

const RankProgram sixteen_bits("sixteen_bits", [](Group& group, const Json& arguments) {
  Run run(
      group,
      quiet({.batch = 1024, .micro_batch = 1, .length = steps(1), .full_determinism = arguments["exact"]}));
  OneWeight model(group.device());
  model.to(at::kBFloat16);
  torch::optim::SGD optimizer(model.parameters(), 0.5);
  run.attach("model", model, optimizer);
  Json result;
  for (auto& step : run.steps()) {
    for (auto& positions : step)
      step.backward_mean(model.weight * (positions.first % 2 == 0 ? 0.875 : 1.125), 1);
    step.reduce();
    result["gradient"] = model.weight.grad().item<double>();
    model.weight.grad().mul_(0.5);
    step.update();
  }
  result["weight"] = model.weight.item<double>();
  return result;
});

TEST_CASE("16-bit gradients are summed in fp32", "[run][device]") {
  const auto [ranks, exact] = GENERATE(table<int, bool>({{1, false}, {3, true}}));
  const auto result = sixteen_bits.run(ranks, {{"exact", exact}})[0];
  CHECK(result["gradient"] == 1);
  CHECK(result["weight"] == 0.75);
}

/// Forward renormalises the rows that it looks up, and each rank looks up others.
const RankProgram drifts("drifts", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.batch = 2,
                        .micro_batch = 1,
                        .length = steps(7),
                        .checkpoints = {.directory = arguments["directory"]}}));
  torch::nn::Embedding model(torch::nn::EmbeddingOptions(20, 8).max_norm(0.1));
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);
  const auto error = error_of<GroupError>([&] {
    for (auto& step : run.steps()) {
      for (auto& positions : step) {
        const auto row = torch::tensor({positions.first}, group.device());
        step.backward_mean((step.number() < arguments["from"] ? model->weight : model(row)).sum(), 1);
      }
      step.update();
      if (step.number() == 5) run.checkpoint();
    }
  });
  return Json{run.progress().steps, error};
});

TEST_CASE("replicas that drift are caught early, before a save and at the end", "[run][device]") {
  const auto [from, caught, saves] =
      GENERATE(table<int, int, bool>({{1, 1, false}, {5, 5, true}, {6, 7, false}}));
  const TempDir folder;
  const auto result = agreed(drifts.run(2, {{"directory", saves ? folder.path() : ""}, {"from", from}}));
  CHECK(result[0] == caught);
  CHECK_THAT(result[1].get<std::string>(), Says({"weight differs", "max_norm"}));
  CHECK(!newest_checkpoint(folder.path()));
}

/// One rank has no micro-batch.
const RankProgram freezes("freezes", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.micro_batch = 1, .length = steps(2)}));
  OneWeight model(group.device());
  const auto other = model.register_parameter("other", torch::ones({}, group.device()));
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  run.attach("model", model, optimizer);
  const auto error = error_of<GroupError>([&] {
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step) {
        if (arguments["in_pass"]) other.set_requires_grad(false);
        step.backward_sum(2 * model.weight + 3 * other, 1);
      }
      other.set_requires_grad(false);
      step.update();
    }
  });
  return Json{model.weight.item<double>(), other.item<double>(), error};
});

TEST_CASE("freezing before the update keeps replicas equal, and on some ranks only is refused",
          "[run][device]") {
  CHECK(agreed(freezes.run(2, {{"in_pass", false}})) == Json{-3, -2, "no error"});
  CHECK_THAT(agreed(freezes.run(2, {{"in_pass", true}}))[2].get<std::string>(),
             Says({"different parameters frozen"}));
}

struct CountingHook : torch::autograd::PostAccumulateGradHook {
  explicit CountingHook(int& count) : calls(count) {}
  void operator()(const at::Tensor& parameter) override { calls += parameter.grad().defined() ? 1 : 0; }
  int& calls;
};

TEST_CASE("a program's own hooks are kept, and can ask for the scale of what they see", "[run]") {
  OneWeight model(torch::kCPU);
  int calls = 0;
  double seen = 0;
  torch::autograd::impl::set_post_acc_grad_hooks(model.weight, std::make_unique<CountingHook>(calls));
  model.weight.register_hook([&](const at::Tensor& gradient) { seen = gradient.item<double>(); });
  {
    Run run(Group::single(), quiet({.micro_batch = 1, .length = steps(2)}));
    torch::optim::SGD optimizer(model.parameters(), 1.0);
    const auto trainee = run.attach("model", model, optimizer);
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * 1.03, 1000);
      CHECK(seen / trainee.gradient_scale() / 1000 == Catch::Approx(1.03));
      step.update();
    }
  }
  (model.weight * 1).backward();
  CHECK(calls == 3);
}

TEST_CASE("with class weights, the mean's denominator gives the whole batch's gradient", "[run]") {
  Run run(Group::single(), quiet({.batch = 12, .micro_batch = 4, .length = steps(1)}));
  const InMemory data(std::pair(torch::randn({12, 3}), torch::arange(12).div(9, "floor")));
  const auto class_weights = torch::tensor({1.0, 10.0});
  torch::nn::Linear model(3, 2);
  const auto [all_inputs, all_labels] =
      data.get_batch(std::vector<std::int64_t>{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11});
  const auto expected = torch::autograd::grad(
      {torch::cross_entropy_loss(model(all_inputs), all_labels, class_weights)}, {model->weight});
  torch::optim::SGD optimizer(model->parameters(), 1.0);
  run.attach("model", model, optimizer);
  for (auto& step : run.steps(data)) {
    for (auto& [inputs, labels] : step) {
      const auto loss = torch::cross_entropy_loss(model(inputs), labels, class_weights);
      step.backward_mean(loss, class_weights.index({labels}).sum());
    }
    step.reduce();
    CHECK(model->weight.grad().allclose(expected[0], 1e-4, 1e-6));
    step.update();
  }
}

/// Only the busy rank has sent its gradients when the exception comes.
const RankProgram drops_step("drops_step", [](Group& group, const Json& arguments) {
  const RunOptions options{.micro_batch = 1, .length = steps(3)};
  std::optional<Toy> toy(std::in_place, group, options);
  ignoring_failure([&] {
    for (auto& step : toy->run.steps()) {
      toy->backward(step, 100);
      throw InjectedFailure();
    }
  });
  const auto error = error_of<GroupError>([&] {
    if (arguments["new_run"]) toy.emplace(group, options);
    for (auto& step : toy->run.steps()) toy->train(step);
  });
  return Json{{"result", toy ? Json(toy->model.weight.item<double>()) : Json(error)},
              {"nccl", lockstep::detail::step_channel(group).is_nccl()}};
});

TEST_CASE("gradients that were sent in a dropped step never reach a later one", "[run][device]") {
  CHECK(agreed(drops_step.run(2, {{"new_run", false}}))["result"] == 1 - 3);
  const auto with_new_run = agreed(drops_step.run(2, {{"new_run", true}}));
  if (with_new_run["nccl"]) {
    CHECK(with_new_run["result"] == 1 - 3);  // On NCCL, a first update's gradients wait for that update.
  } else {
    CHECK_THAT(with_new_run["result"].get<std::string>(), Says({"sent by only some ranks"}));
  }
}

/// Step 2 freezes a parameter. The last rank then throws before its backward, and the others after theirs.
const RankProgram freezes_and_drops("freezes_and_drops", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.batch = 2,
                        .micro_batch = 1,
                        .length = steps(3),
                        .full_determinism = true,
                        .reduction = {.bucket_bytes = 1024},
                        .shard_optimizer = arguments["sharded"]}));
  OneWeight model(group.device());
  const auto other = model.register_parameter("other", torch::ones({4096}, group.device()));
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  run.attach("model", model, optimizer);
  const auto train = [&](std::int64_t failing_step) {
    for (auto& step : run.steps()) {
      const bool fails = step.number() == failing_step;
      if (fails) other.set_requires_grad(false);
      if (fails && group.rank() + 1 == group.size()) throw InjectedFailure();
      for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight + other.sum(), 1);
      if (fails) throw InjectedFailure();
      step.update();
    }
  };
  ignoring_failure([&] { train(2); });
  other.set_requires_grad(arguments["thaws"]);
  train(0);
  return Json{model.weight.item<double>(), other.mean().item<double>()};
});

TEST_CASE("a dropped step is repeated even if only some ranks had seen what it froze",
          "[run][device][extra]") {
  const auto [ranks, sharded, thaws] =
      GENERATE(table<int, bool, bool>({{2, false, false}, {2, true, true}, {3, false, true}}));
  CHECK(agreed(freezes_and_drops.run(ranks, {{"sharded", sharded}, {"thaws", thaws}})) ==
        Json{1 - 3, thaws ? 1 - 3 : 1 - 1});
}

const RankProgram own_loop_drifts("own_loop_drifts", [](Group& group, const Json&) {
  OneWeight model(group.device());
  auto count = model.register_buffer("count", torch::zeros({}, group.device()));
  DataParallel parallel(group, ModelRef(model, {.summed = {"count"}}), {.check_replicas_every = 100});
  const auto step = [&](std::int64_t done) {
    for ([[maybe_unused]] const auto index : parallel.begin_step(done, 3)) {
      count += 1;
      parallel.backward_sum(model.weight * 1, 1);
    }
    parallel.reduce();
  };
  step(0);
  model.weight.detach().add_(group.rank());
  return Json{count.item<double>(), parallel.gradient_scale(), error_of<GroupError>([&] { step(1); })};
});

TEST_CASE("DataParallel sums buffers and checks its replicas too", "[train][device]") {
  const auto result = agreed(own_loop_drifts.run(2));
  CHECK(result[0] == 3);
  CHECK(result[1] == 1);
  CHECK_THAT(result[2].get<std::string>(), Says({"weight differs"}));
}

TEST_CASE("a step's time is linear in its metrics", "[run]") {
  const TempDir folder;
  const auto seconds_for = [&](int names) {
    Toy toy(Group::single(),
            {.micro_batch = 1, .length = steps(3), .report = {.log = folder / std::to_string(names)}});
    const auto start = std::clock();
    for (auto& step : toy.run.steps()) {
      for ([[maybe_unused]] auto& batch : step) {
        for (int name = 0; name < names; ++name) step.add_sum(std::to_string(name), 1);
        step.backward_sum(toy.model.weight * 1, 1);
      }
      step.update();
    }
    return std::clock() - start;
  };
  // A square would take 256 times as long.
  CHECK(seconds_for(16'000) < 80 * seconds_for(1000));
}

}  // namespace trainer_test
