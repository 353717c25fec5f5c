#include <lockstep/lockstep.hpp>

#include "support/files.hpp"
#include "support/toy.hpp"

namespace run_test {
using namespace lockstep;
using namespace support;

const RankProgram warm_up("warm_up", [](Group& group, const Json&) {
  Toy toy(group, {.batch = 16, .micro_batch = 2, .length = steps(40)}, linear({.warmup = updates(8)}));
  Json rates;
  for (auto& step : toy.run.steps()) rates.push_back(toy.train(step).lr);
  return rates;
});

TEST_CASE("in a run the rate peaks after the warmup's updates, on any number of ranks", "[run]") {
  const auto rates = agreed(warm_up.run(4));
  REQUIRE(rates.size() == 40);
  CHECK(std::max_element(rates.begin(), rates.end()) - rates.begin() == 8);
  CHECK(rates == warm_up.run(1)[0]);
}

TEST_CASE("in a run the schedule ends with the data, whatever the accumulation", "[run]") {
  Toy toy(Group::single(), {.batch = 12, .micro_batch = GENERATE(12, 3), .length = epochs(1)}, linear());
  std::vector<double> rates;
  for (auto& step : toy.run.steps(numbers(96))) rates.push_back(toy.train(step).lr);
  CHECK(rates == std::vector{1.0, 0.875, 0.75, 0.625, 0.5, 0.375, 0.25, 0.125});
  CHECK(toy.run.ending() == Ending::finished);
}

TEST_CASE("a run's length counts in any unit", "[run]") {
  const auto [length, expected] = GENERATE(table<Amount, int>(
      {{steps(5), 5}, {updates(5), 6}, {samples(17), 5}, {tokens(120), 3}, {epochs(2), 10}}));
  Toy toy(Group::single(), {.batch = 4, .micro_batch = 4, .length = length, .tokens_per_sample = 10});
  for (auto& step : toy.run.steps(numbers(20))) {
    if (step.number() == 2) step.skip_update();
    toy.train(step);
  }
  CHECK(toy.run.progress().steps == expected);
}

TEST_CASE("a step that overflows consumes its data and moves no schedule", "[run][device]") {
  Toy toy(Group::single(device()),
          {.batch = 2, .micro_batch = 2, .length = steps(6), .precision = Precision::fp16},
          linear({.end = updates(8)}));
  Json skips;
  for (auto& step : toy.run.steps()) skips.push_back(toy.train(step, step.number() <= 2 ? INFINITY : 1).skip);
  CHECK(skips == Json{Skip::non_finite, Skip::non_finite, Skip::none, Skip::none, Skip::none, Skip::none});
  CHECK(toy.run.progress().samples == 12);
  CHECK(toy.trainee.applied().updates == 4);
  CHECK(toy.optimizer.param_groups()[0].options().get_lr() == 0.5);
  CHECK(toy.model.weight.item<double>() == 1 - (1 + 0.875 + 0.75 + 0.625));
}

TEST_CASE("a run that stays non-finite ends with an error and its weights intact", "[run]") {
  Toy toy(Group::single(), {.micro_batch = 1}, constant(), {.max_non_finite = 2});
  const auto loop = [&] {
    for (auto& step : toy.run.steps()) toy.train(step, NAN);
  };
  CHECK_THROWS_MATCHES(loop(), NumericError, Says({"toy", "3 updates in a row", "learning rate"}));
  CHECK(toy.model.weight.item<double>() == 1);
}

const RankProgram one_rank_objects("one_rank_objects", [](Group& group, const Json&) {
  Toy toy(group, {.batch = 3, .micro_batch = 1, .length = steps(20)});
  Json skips;
  for (auto& step : toy.run.steps()) {
    const auto objects_at = [&](int number) { return group.rank() == 1 && step.number() == number; };
    toy.backward(step, objects_at(4) ? NAN : 1);
    if (objects_at(2)) step.skip_update();
    if (objects_at(6)) toy.run.request_stop();
    if (step.number() == 5) step.reduce();
    if (objects_at(5)) step.skip_update();
    skips.push_back(step.update().skip);
  }
  return Json{skips, toy.model.weight.item<double>(), toy.run.ending()};
});

TEST_CASE("what one rank sees or asks for is decided by all, at the same step", "[run][device]") {
  const Json skips{Skip::none, Skip::requested, Skip::none, Skip::non_finite, Skip::requested, Skip::none};
  CHECK(agreed(one_rank_objects.run(3)) == Json{skips, -2, Ending::stopped});
}

const RankProgram preempted("preempted", [](Group& group, const Json& arguments) {
  Toy toy(group, {.batch = 3,
                  .micro_batch = 1,
                  .length = steps(20),
                  .checkpoints = {.directory = arguments["directory"]},
                  .stop = {.time_limit = std::chrono::duration<double>(
                               group.is_main() ? arguments.value("limit", 1e6) : 1e6)}});
  try {
    for (auto& step : toy.run.steps()) {
      if (group.rank() == 2 && step.number() == 7) std::raise(SIGTERM);
      toy.train(step);
    }
  } catch (const Interrupted&) {
    return Json{toy.run.progress().steps, toy.run.ending()};
  }
  return Json();
});

TEST_CASE("a signal to one rank, or its time limit, stops all at one step with one checkpoint", "[run]") {
  const auto [limit, last_step] = GENERATE(table<double, int>({{1e6, 7}, {1e-9, 1}}));
  const TempDir folder;
  const Json arguments{{"directory", folder / "saved"}, {"limit", limit}};
  CHECK(run(preempted.command(3, arguments, folder / "results")).status == interrupted_status);
  CHECK(agreed(RankProgram::read_results(3, folder / "results")) == Json{last_step, Ending::interrupted});
  const auto saved = list_checkpoints(folder / "saved");
  REQUIRE(saved.size() == 1);
  CHECK(saved[0].step == last_step);
}

TEST_CASE("gradients that are changed after reduce are the ones that are clipped and applied",
          "[run][device]") {
  Toy toy(Group::single(device()), {.micro_batch = 1, .length = steps(1)}, constant(), {.max_grad_norm = 2});
  for (auto& step : toy.run.steps()) {
    toy.backward(step);
    CHECK(step.reduce().grad_norm == 1);
    toy.model.weight.mutable_grad() = toy.model.weight.grad() * -8;
    CHECK(step.update().grad_norm == 8);
  }
  CHECK(toy.model.weight.item<double>() == Catch::Approx(3));
}

const RankProgram two_models("two_models", [](Group& group, const Json&) {
  Toy toy(group, {.batch = 2, .micro_batch = 1, .length = steps(1)});
  OneWeight other(group.device());
  torch::optim::SGD optimizer(other.parameters(), 1.0);
  const auto second = toy.run.attach("other", other, optimizer);
  Json seen;
  for (auto& step : toy.run.steps()) {
    for ([[maybe_unused]] auto& batch : step) {
      step.backward_mean(toy.trainee, 2 * toy.model.weight * other.weight, 1);
      step.backward_mean(second, 5 * toy.model.weight * other.weight, 1);
      step.add_sum("count", 1);
    }
    const auto result = step.update(second);
    seen = {result.loss, result.metrics["count"], step.update(toy.trainee).loss};
  }
  return Json{seen, toy.model.weight.item<double>(), other.weight.item<double>()};
});

TEST_CASE("each of several models gets its own loss's gradients only", "[run][device]") {
  CHECK(agreed(two_models.run(3)) == Json{{5, 2, 2}, -1, -4});
}

static_assert(std::derived_from<lockstep::Error, std::runtime_error> &&
              std::derived_from<lockstep::OptionError, lockstep::Error> &&
              std::derived_from<lockstep::UsageError, lockstep::Error> &&
              std::derived_from<lockstep::FileError, lockstep::Error> &&
              std::derived_from<lockstep::GroupError, lockstep::Error> &&
              std::derived_from<lockstep::NumericError, lockstep::Error>);
static_assert(lockstep::Stateful<lockstep::LossScaler> && lockstep::HasFields<lockstep::Progress>);

TEST_CASE("a run with every option", "[run]") {
  const support::TempDir folder;
  const auto group = lockstep::Group::single();
  const lockstep::RunOptions options{
      .seed = 1,
      .batch = 8,
      .micro_batch = 4,
      .length = lockstep::epochs(3),
      .tokens_per_sample = 2,
      .epoch_end = lockstep::EpochEnd::short_step,
      .max_steps_per_epoch = 100,
      .precision = lockstep::Precision::fp32,
      .full_determinism = false,
      .threads = 1,
      .checkpoints = {.directory = folder.path(), .keep_best = lockstep::Better::lower},
      .loader = {},
      .report = {.progress = false},
      .stop =
          lockstep::StopOptions{
              .after_steps = 100, .time_limit = std::chrono::hours(1), .signals = {SIGTERM}},
      .reduction = lockstep::ReductionOptions{.overlap = true, .bucket_bytes = 1 << 20},
      .check_replicas_every = 1};
  lockstep::Run run(group, options);
  lockstep::InMemory training(std::pair(torch::randn({20, 3}), torch::randint(2, {20})));
  auto validation = training;
  torch::nn::Linear model(3, 2);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const lockstep::ScheduledTrainee trainee =
      run.attach("model", lockstep::ModelRef(model), lockstep::Optimizers(optimizer), lockstep::constant(),
                 lockstep::UpdateOptions{.max_grad_norm = 1.0, .max_non_finite = 3, .loss_scaler = {}}, {});
  double best = 0;
  run.add("best", best);
  CHECK(run.ending() == lockstep::Ending::none);

  for (auto& step : run.steps(training)) {
    for (auto& [inputs, labels] : step) {
      const auto logits = model(inputs);
      step.backward_mean(torch::cross_entropy_loss(logits, labels), labels.size(0));
      step.add_sum("correct", logits.argmax(1).eq(labels).sum());
    }
    const auto result = step.update();
    step.log("grad_norm", result.grad_norm);

    if (step.ends_epoch()) {
      auto evaluation = run.evaluate(validation);
      for (auto& [inputs, labels] : evaluation) {
        const auto logits = model(inputs);
        evaluation.add_mean("loss", torch::cross_entropy_loss(logits, labels), labels.size(0));
        evaluation.gather("predictions", logits.argmax(1));
      }
      const auto scores = evaluation.finish();
      step.log("validation_loss", scores.metrics["loss"]);
      run.checkpoint(scores.metrics["loss"]);
    }
  }
  CHECK(run.ending() == lockstep::Ending::finished);
  CHECK(run.progress().steps == 9);
  CHECK(trainee.name() == "model");
  CHECK(trainee.applied().tokens == 120);
  CHECK(trainee.loss_scale() == 1);
  CHECK(trainee.scheduler().lr() == 0.1);
  CHECK(lockstep::best_checkpoint(folder.path(), lockstep::Better::lower).has_value());
  lockstep::check_replicas(group, model);
  CHECK(lockstep::weights_digest(model) == lockstep::weights_digest(model.ptr()));

  lockstep::Evaluation evaluation(group, {model}, validation,
                                  lockstep::EvaluationOptions{.micro_batch = 8,
                                                              .drop_last = true,
                                                              .max_batches = 5,
                                                              .workers = 0,
                                                              .seed = 1,
                                                              .precision = lockstep::Precision::fp32});
  for (auto& batch : evaluation) evaluation.add_sum("seen", lockstep::Number(batch.first.size(0)));
  const lockstep::EvaluationResult result = evaluation.finish();
  CHECK(result.samples == 16);
  CHECK(result.rows.empty());
  const lockstep::Metrics& metrics = result.metrics;
  CHECK(metrics.contains("seen"));
  for (const auto& [name, value] : metrics) CHECK(value == 16);
}

TEST_CASE("a log has tokens only if the weights are not samples, whatever steps are left out", "[run]") {
  const TempDir folder;
  const int weight = GENERATE(2, 5);
  for (const int stop : {4, 6}) {
    Toy toy(Group::single(), {.batch = 2,
                              .micro_batch = 2,
                              .checkpoints = {.directory = folder / "saved"},
                              .report = {.log = folder / "log"},
                              .stop = {.after_steps = stop},
                              .pass_over = {{2, 2}}});
    for (auto& step : toy.run.steps()) {
      for ([[maybe_unused]] auto& batch : step)
        step.backward_mean(toy.model.weight * 1, step.number() == 4 ? 0 : weight);
      step.update();
    }
  }
  std::vector<int> tokens;
  std::istringstream lines(read_file(folder / "log"));
  for (std::string line; std::getline(lines, line);) tokens.push_back(Json::parse(line).value("tokens", 0));
  CHECK(tokens == (weight == 2 ? std::vector{0, 0, 0, 0, 0} : std::vector{5, 10, 10, 15, 20}));
}

}  // namespace run_test
