// What the first port of a plain LibTorch program needs.
#include "support/training.hpp"

namespace new_user_test {
using namespace lockstep;
using namespace support;

/// The loss of a sample is its number, and its class is that modulo 3.
const RankProgram counting("epoch totals", [](Group& group, const Json& job) {
  Run run(
      group,
      quiet({.batch = 4,
             .micro_batch = 2,
             .length = epochs(2),
             .checkpoints = {.directory = job.value("directory", ""), .every = steps(1), .optional = true},
             .stop = {.after_steps = job.value("stop", 100)}}));
  OneWeight model(group.device());
  torch::optim::SGD optimizer(model.parameters(), 0.0);
  run.attach("model", model, optimizer);
  auto dataset = numbers(11);
  const auto add_by_class = [](auto& pass, const at::Tensor& ids) {
    const auto members = torch::one_hot(ids.to(at::kLong) % 3, 4);
    pass.add_vector_mean("mean", (members * ids.unsqueeze(1)).sum(0) / members.sum(0), members.sum(0));
    pass.add_vector_sum("count", members.sum(0));
  };
  Json seen;
  for (auto& step : run.steps(dataset)) {
    for (auto& ids : step) {
      step.backward_mean((model.weight * ids).mean(), ids.size(0));
      add_by_class(step, ids);
      step.add_sum("not UTF-8: \xe9", 1);
    }
    step.update();
    const EpochTotals totals = step.epoch_totals();
    if (step.ends_epoch())
      seen["epochs"].push_back({totals.loss, totals.metrics.vector("mean"), totals.metrics.vector("count")});
  }
  auto evaluation = run.evaluate(dataset);
  for (auto& ids : evaluation) {
    add_by_class(evaluation, ids);
    evaluation.gather("indices", torch::tensor(evaluation.indices()));
  }
  const auto result = evaluation.finish();
  seen["evaluation"] = {result.metrics.vector("mean"), values_of(result.rows.at("indices"))};
  return seen;
});

TEST_CASE("an epoch's totals and a metric by class count every sample once, also across a resume",
          "[scenarios][device]") {
  const Json means{4.5, 5.5, 5, nullptr}, epoch{5, means, {4, 4, 3, 0}};
  const Json expected{{"epochs", {epoch, epoch}},
                      {"evaluation", {means, {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10}}}};
  CHECK(counting.run(1)[0] == expected);
  const TempDir folder;
  counting.run(2, {{"directory", folder.path()}, {"stop", 2}});
  CHECK(agreed(counting.run(3, {{"directory", folder.path()}})) == expected);
}

TEST_CASE("a vector metric of the wrong shape is refused", "[scenarios]") {
  auto dataset = numbers(1);
  Evaluation evaluation(Group::single(), {}, dataset, {.micro_batch = 1});
  CHECK_THROWS_MATCHES(evaluation.indices(), UsageError, Says({"inside the loop"}));
  for (auto& ids : evaluation) {
    CHECK_THROWS_MATCHES(evaluation.add_vector_sum("pairs", torch::ones({2, 2})), OptionError,
                         Says({"pairs", "flatten()"}));
    CHECK_THROWS_MATCHES(evaluation.add_vector_mean("hits", torch::ones(3), ids), OptionError,
                         Says({"3 elements and 1 weights"}));
  }
}

TEST_CASE("one type holds any schedule, or none", "[scenarios]") {
  const auto [name, expected] =
      GENERATE(table<std::string, std::vector<double>>({{"none", {1, 1, 1, 1}},
                                                        {"linear", {1, 0.75, 0.5, 0.25}},
                                                        {"callable", {1, 2, 3, 4}},
                                                        {"StepLR", {1, 1, 1, 1}},
                                                        {"by epoch", {1, 1, 2, 2}},
                                                        {"plateau", {1, 1, 0.5, 0.25}}}));
  CAPTURE(name);
  const auto group = Group::single();
  Run run(group, quiet({.micro_batch = 1, .length = epochs(2)}));
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  const auto rising = [](std::int64_t count) { return 1.0 + static_cast<double>(count); };
  AnySchedule schedule;
  if (name == "linear") schedule = linear();
  if (name == "callable") schedule = rising;
  if (name == "StepLR") schedule = torch::optim::StepLR(optimizer, 10, 0.5);
  if (name == "by epoch") schedule = per_epoch(rising);
  if (name == "plateau") schedule = reduce_on_plateau({.factor = 0.5, .patience = 0});
  const auto trainee = run.attach("model", model, optimizer, schedule);
  std::vector<double> rates;
  for (auto& step : run.steps(numbers(2))) {
    for (auto& ids : step) step.backward_mean(model.weight * ids.sum(), 1);
    rates.push_back(step.update().lr);
    if (schedule.follows_metric()) trainee.scheduler().report(1, group);
  }
  CHECK(rates == expected);
  if (name != "plateau")
    CHECK_THROWS_MATCHES(trainee.scheduler().report(1), UsageError, Says({"follows_metric"}));
  if (name == "by epoch")
    CHECK_THROWS_MATCHES(ProcessAwareScheduler(optimizer, schedule), OptionError, Says({"for a Run"}));
}

const MainProgram idling("idle ranks", [](int argc, char** argv, const Json& job) {
  const std::vector<const char*> constant(argv, argv + argc);
  return launch(argc, constant.data(), {.nproc = 2, .device = device_choice()}, [&](Group& group) {
    Run run(group, quiet({.batch = job["batch"].get<int>(),
                          .micro_batch = 2,
                          .length = epochs(2),
                          .checkpoints = {.optional = true}}));
    OneWeight model(group.device());
    torch::optim::SGD optimizer(model.parameters(), 0.0);
    run.attach("model", model, optimizer);
    for (auto& step : run.steps(numbers(9))) {
      for (auto& ids : step) step.backward_mean(model.weight * ids.sum(), 1);
      step.update();
      run.checkpoint();
    }
  });
});

TEST_CASE("idle ranks are reported once, but not for the short end of an epoch", "[scenarios]") {
  const auto output = run_ok(idling.command({{"batch", 2}}));
  CHECK_THAT(output, Says({"1 of the 2 ranks is idle"}));
  CHECK(output.find("idle") == output.rfind("idle"));
  CHECK_THAT(run_ok(idling.command({{"batch", 4}})), !Says({"idle"}) && !Says({"nowhere to save"}));
}

/// Fits a line with LBFGS, whose closure is one step of a DataParallel.
const RankProgram fitting("LBFGS", [](Group& group, const Json&) {
  set_seed(1);
  torch::nn::Linear model(2, 1);
  model->to(group.device());
  const auto inputs = torch::randn({48, 2}).to(group.device());
  const auto points = inputs.chunk(6), targets = (3 * inputs.sum(1, true) - 1).chunk(6);
  DataParallel parallel(group, model, {.full_determinism = true, .seed = 1});
  torch::optim::LBFGS lbfgs(model->parameters(), torch::optim::LBFGSOptions().line_search_fn("strong_wolfe"));
  const auto closure = [&] {
    for (const auto index : parallel.begin_step(0, std::ssize(points)))
      parallel.backward_mean(torch::mse_loss(model(points[index]), targets[index]), points[index].size(0));
    return torch::tensor(parallel.reduce().loss);
  };
  lbfgs.step(closure);
  return Json{weights_digest(model), closure().item<double>()};
});

TEST_CASE("LBFGS with a line search has the same bits on any layout", "[scenarios]") {
  const auto expected = fitting.run(1)[0];
  CHECK(expected[1] < 1e-6);
  CHECK(agreed(fitting.run(4)) == expected);
}

}  // namespace new_user_test
