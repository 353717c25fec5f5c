#include <lockstep/lockstep.hpp>
#include <lockstep/run/flags.hpp>

#include "support/files.hpp"

namespace run_api {

static_assert(std::tuple(LOCKSTEP_VERSION_MAJOR, LOCKSTEP_VERSION_MINOR, LOCKSTEP_VERSION_PATCH) >=
              std::tuple(0, 1, 0));
static_assert(std::derived_from<lockstep::Error, std::runtime_error> &&
              std::derived_from<lockstep::OptionError, lockstep::Error> &&
              std::derived_from<lockstep::UsageError, lockstep::Error> &&
              std::derived_from<lockstep::FileError, lockstep::Error> &&
              std::derived_from<lockstep::GroupError, lockstep::Error> &&
              std::derived_from<lockstep::NumericError, lockstep::Error>);
static_assert(lockstep::Stateful<lockstep::LossScaler> && lockstep::HasFields<lockstep::Progress>);

TEST_CASE("api: units, seeds and layouts", "[api]") {
  using lockstep::Purpose, lockstep::Unit;
  CHECK(lockstep::steps(1) == lockstep::Amount{.unit = Unit::steps, .count = 1, .fraction = 0});
  CHECK(lockstep::updates(1).unit == Unit::updates);
  CHECK(lockstep::samples(1).unit == Unit::samples);
  CHECK(lockstep::tokens(1).unit == Unit::tokens);
  CHECK(lockstep::epochs(1).unit == Unit::epochs);
  CHECK(lockstep::fraction(0.5).unit == Unit::fraction);
  CHECK(lockstep::to_string(lockstep::epochs(2)) == "epochs(2)");

  // Stored runs depend on these.
  std::uint64_t all = 0;
  for (const auto purpose : {Purpose::shuffle, Purpose::sample, Purpose::step, Purpose::micro_batch,
                             Purpose::evaluation, Purpose::user}) {
    all = lockstep::derive_seed(all, purpose, 7, 8);
  }
  CHECK(all == 0x15433fdb6eb45461);

  const lockstep::Layout layout{.rank = 3, .world_size = 4, .ranks_per_replica = 2, .replica_stride = 0};
  CHECK(layout.replicas() == 2);
  CHECK(layout.replica() == 1);
}

TEST_CASE("api: the usual flags", "[api]") {
  lockstep::Flags flags{
      .launch = {}, .run = {.batch = 32, .micro_batch = 8}, .data = "corpus", .export_file = {}};
  CLI::App app;
  lockstep::add_flags(app, flags);
  app.parse(
      "--nproc 2 --workers 1 --threads 3 --device cpu --backend gloo --timeout 60 --seed "
      "18446744073709551615 "
      "--full-determinism --precision bf16 --steps 9 --rampup 8:8:1000 --batch 64 --micro-batch 4 --data d "
      "--checkpoint-dir c --checkpoint-every 5 --checkpoint-in-background --allow-change seed --stop-after 2 "
      "--time-limit 7 --log l --tensorboard t --export e");
  CHECK(flags.launch.nproc == 2);
  CHECK(flags.run.seed == std::numeric_limits<std::uint64_t>::max());
  CHECK(flags.run.precision == lockstep::Precision::bf16);
  CHECK(flags.run.batch.size_at(0) == 8);
  CHECK(flags.run.batch.largest_size() == 64);
  CHECK(flags.export_file == "e");
}

TEST_CASE("api: a run with every option", "[api]") {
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

TEST_CASE("api: the calls of a step", "[api]") {
  lockstep::Run run(lockstep::Group::single(), {.batch = 2, .micro_batch = 2, .report = {.progress = false}});
  torch::nn::Linear model(1, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const lockstep::Trainee trainee = run.attach("model", model, optimizer);

  for (lockstep::Step<lockstep::Positions>& step : run.steps()) {
    CHECK(std::tuple(step.number(), step.epoch(), step.size(), step.micro_batches(), step.left_unused()) ==
          std::tuple(1, 0, 2, 1, 0));
    for (auto& positions : step) {
      CHECK(step.micro_batch_index() == 0);
      step.backward_sum(model->bias.sum(), positions.size);
      step.add_mean("one", 1, positions.size);
    }
    if (step.reduce().grad_norm > 0.1) step.skip_update();
    run.request_stop();
    CHECK(step.update().skip == lockstep::Skip::requested);
  }
  CHECK(run.ending() == lockstep::Ending::stopped);

  lockstep::Steps rest = run.steps();
  for (auto& step : rest) {
    for (auto& positions : step) step.backward_sum(trainee, model->bias.sum(), positions.size);
    step.reduce(trainee);
    const lockstep::UpdateResult result = step.update(trainee);
    CHECK(std::tuple(result.applied(), result.weight, result.lr) == std::tuple(true, 2, 0.1));
    CHECK((result.skip == lockstep::Skip::none && result.skip != lockstep::Skip::non_finite));
    CHECK((std::isfinite(result.loss) && !result.metrics.contains("one")));

    for (auto& positions : step) step.backward_mean(trainee, model->bias.sum(), 0 * positions.size);
    CHECK(step.update(trainee).skip == lockstep::Skip::no_weight);
    run.finish();
  }
  CHECK(run.ending() != lockstep::Ending::interrupted);
  run.print("finished after {} steps", run.progress().steps);
}

}  // namespace run_api
