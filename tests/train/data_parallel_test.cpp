#include <lockstep/data/in_memory.hpp>
#include <lockstep/data/loader.hpp>
#include <lockstep/data/torch_loader.hpp>
#include <lockstep/lockstep.hpp>
#include <lockstep/plan/sampler.hpp>
#include <lockstep/train/data_parallel.hpp>

#include "support/training.hpp"

namespace data_parallel_test {
using namespace lockstep;
using namespace support;

/// Has dropout, buffers that forward changes, and parameters that some or all micro-batches leave unused.
struct Network : torch::nn::Module {
  at::Tensor loss(const at::Tensor& ids) {
    auto x = first(torch::stack({ids.sin(), ids.cos(), ids / 40}, 1));
    x = torch::dropout(norm(torch::stack({x, x.square()}, 2)).sum(2), 0.25, is_training());
    if (ids[0].item<int>() % 3 == 0) x = x * sometimes;
    return last(x).to(torch::kFloat).square().mean();
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(3, 40));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(40));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(40, 2));
  at::Tensor sometimes = register_parameter("sometimes", torch::randn(40));
  at::Tensor never = register_parameter("never", torch::randn(3));
};

constexpr std::int64_t last_step = 12;
/// With the short last step of an epoch, steps have 1, 2, 4 and 7 micro-batches.
const BatchOptions batches{.seed = 3, .batch = BatchSchedule::parse("0:2 4:8 20:14"), .micro_batch = 2};
const ReductionOptions small_buckets{.bucket_bytes = 256};
const LossScalerOptions overflowing{.initial_scale = 1 << 19, .growth_interval = 3};

LrSchedule schedule() { return cosine({.warmup = updates(2), .end = updates(last_step)}); }
Precision precision_of(const Json& arguments) {
  return arguments.value("fp16", false) ? Precision::fp16 : Precision::fp32;
}
Json numbers_of(const UpdateResult& result) {
  return fmt::format("{} {:a} {:a} {}", static_cast<int>(result.skip), result.loss, result.grad_norm,
                     result.weight);
}

const RankProgram with_run("data parallel: run", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.seed = batches.seed,
                        .batch = batches.batch,
                        .micro_batch = *batches.micro_batch,
                        .length = steps(last_step),
                        .precision = precision_of(arguments),
                        .full_determinism = true}));
  Network model;
  model.to(group.device());
  torch::optim::AdamW optimizer(model.parameters(), 0.01);
  run.attach("model", model, optimizer, schedule(), {.max_grad_norm = 1.0, .loss_scaler = overflowing});
  Json seen;
  for (auto& step : run.steps(numbers(arguments.value("size", 37)))) {
    for (auto& ids : step) step.backward_mean(model.loss(ids), ids.size(0));
    seen["steps"].push_back(numbers_of(step.update()));
  }
  seen["digest"] = weights_digest(model);
  return seen;
});

const RankProgram with_own_loop("data parallel: own loop", [](Group& group, const Json& arguments) {
  const auto precision = precision_of(arguments);
  set_seed(batches.seed + group.rank());  // The main rank's weights must win.
  Network model;
  model.to(group.device());
  torch::optim::AdamW optimizer(model.parameters(), 0.01);
  ProcessAwareScheduler scheduler(optimizer, schedule());
  DataParallel parallel(
      group, model,
      {.full_determinism = true,
       .seed = batches.seed,
       .max_grad_norm = 1.0,
       .loss_scaler = precision == Precision::fp16 ? std::optional(overflowing) : std::nullopt,
       .expected_weight = 2,
       .reduction = small_buckets});
  const auto dataset = numbers(37);
  Loader loader(dataset, batches, group);
  Checkpointer checkpointer(group, {.directory = arguments.value("directory", "")});
  checkpointer.add("model", model);
  checkpointer.add("optimizer", model, optimizer);
  checkpointer.add("scheduler", scheduler);
  checkpointer.add("parallel", parallel);
  checkpointer.add("loader", loader);
  auto steps_done = checkpointer.resume().value_or(0);

  Json seen;
  for (const auto stop = arguments.value("stop", last_step); steps_done < stop;) {
    for (auto& step : loader) {
      parallel.begin_step(steps_done, step.micro_batches());
      for (auto& ids : step) {
        const Autocast autocast(group.device(), precision);
        parallel.backward_mean(model.loss(ids), ids.size(0));
      }
      const auto result = parallel.reduce();
      optimizer.step();
      if (result.applied()) scheduler.step();
      seen["steps"].push_back(numbers_of(result));
      if (++steps_done == stop) break;
    }
  }
  checkpointer.save(steps_done);
  seen["digest"] = weights_digest(model);
  return seen;
});

TEST_CASE("DataParallel has the bits of Run on 1, 2 and 3 ranks", "[train][device]") {
  const Json arguments{{"fp16", GENERATE(false, true)}};
  const auto expected = with_run.run(1, arguments)[0];
  REQUIRE(expected["steps"].size() == last_step);
  const auto skipped = std::ranges::count_if(
      expected["steps"], [](const Json& step) { return step.get<std::string>()[0] != '0'; });
  CHECK((skipped > 0) == arguments["fp16"]);
  CHECK(skipped < last_step);
  for (const int ranks : {1, 2, 3}) {
    CAPTURE(ranks);
    CHECK(agreed(with_own_loop.run(ranks, arguments)) == expected);
  }
}

TEST_CASE("DataParallel resumes on other layouts with the same bits", "[train][device]") {
  const TempDir folder;
  with_own_loop.run(3, {{"fp16", true}, {"directory", folder.path()}, {"stop", 4}});
  const auto resumed = agreed(with_own_loop.run(2, {{"fp16", true}, {"directory", folder.path()}}));
  CHECK(resumed["steps"].size() == last_step - 4);
  CHECK(resumed["digest"] == with_run.run(1, {{"fp16", true}})[0]["digest"]);
}

struct Numbers : torch::data::Dataset<Numbers, torch::data::TensorExample> {
  torch::data::TensorExample get(std::size_t index) override {
    return torch::tensor(static_cast<float>(index));
  }
  std::optional<std::size_t> size() const override { return 38; }
};

/// Leaves its loop after step `stop`, and goes on with a new sampler and loader.
const RankProgram with_torch_loader("data parallel: torch loader", [](Group& group, const Json&) {
  constexpr std::int64_t micro_batch = 2;
  const auto seed = batches.seed;
  const auto ramp = batches.batch;
  set_seed(seed);
  Network model;
  model.to(group.device());
  torch::optim::AdamW optimizer(model.parameters(), 0.01);
  ProcessAwareScheduler scheduler(optimizer, schedule());
  DataParallel parallel(
      group, model,
      {.full_determinism = true, .seed = seed, .max_grad_norm = 1.0, .expected_weight = micro_batch});
  std::int64_t steps_done = 0;
  std::optional<TorchSampler::State> saved;
  for (const auto stop : {std::int64_t{4}, last_step}) {
    TorchSampler sampler({.size = 38,
                          .layout = group.layout(),
                          .seed = seed,
                          .remainder = Remainder::uneven,
                          .micro_batch = micro_batch},
                         ramp);
    if (saved) sampler.restore(*saved);
    const auto loader = torch::data::make_data_loader(
        Numbers().map(torch::data::transforms::Stack<torch::data::TensorExample>()), sampler,
        torch::data::DataLoaderOptions().workers(2));
    while (steps_done < stop) {
      for (auto& batch : sampler.epoch_of(*loader)) {
        const auto pieces = batch.data.to(group.device()).split(micro_batch);
        const auto own = parallel.begin_step(steps_done, sampler.last_step().micro_batches);
        for (std::size_t k = 0; k < own.size(); ++k)
          parallel.backward_mean(model.loss(pieces[k]), pieces[k].size(0));
        if (parallel.reduce().applied()) {
          optimizer.step();
          scheduler.step();
        }
        if (++steps_done == stop) break;
      }
    }
    saved = sampler.state();
  }
  return Json(weights_digest(model));
});

TEST_CASE("LibTorch's loader and DataParallel have the bits of Run, with idle ranks too", "[train][device]") {
  const auto expected = with_run.run(1, {{"size", 38}})[0]["digest"];
  for (const int ranks : {1, 3}) {
    CAPTURE(ranks);
    CHECK(agreed(with_torch_loader.run(ranks)) == expected);
  }
}

/// Rank r has r micro-batches, whose means are 10 r, 10 r + 1, ... and whose weights are 1, 2, ...
const RankProgram uncounted("data parallel: uncounted", [](Group& group, const Json& arguments) {
  OneWeight model(group.device());
  const auto unused = model.register_parameter("unused", torch::ones(2, group.device()));
  auto calls = model.register_buffer("calls", torch::zeros({}, group.device()));
  DataParallel parallel(group, model, {.full_determinism = arguments["full_determinism"]});
  Json seen;
  for (int step = 0; step < 3; ++step) {
    if (step == 2) model.zero_grad(/*set_to_none=*/false);
    calls += 1;
    for (int i = 0; i < group.rank(); ++i)
      parallel.backward_mean(model.weight * (10 * group.rank() + i), i + 1);
    const auto result = parallel.reduce();
    seen.push_back(
        {result.loss, model.weight.grad().item<double>(), unused.grad().defined(), calls.item<int>() - step});
  }
  calls += 1;
  if (group.is_main()) parallel.skip_update();
  parallel.backward_sum(model.weight * 1, 1);
  seen.push_back({parallel.reduce().skip, model.weight.grad().defined(), calls.item<int>()});
  return seen;
});

TEST_CASE("with no begin_step, ranks have any number of micro-batches", "[train][device]") {
  const auto [ranks, full_determinism, mean] =
      GENERATE(table<int, bool, double>({{2, false, 10}, {3, false, 18}, {3, true, 18}}));
  const TempDir results;
  const auto output =
      run_ok(uncounted.command(ranks, {{"full_determinism", full_determinism}}, results.path()));
  const Json step{mean, mean, false, 1};
  CHECK(agreed(RankProgram::read_results(ranks, results.path())) ==
        Json{step, step, step, {Skip::requested, false, 4}});
  CHECK(Says({"this number of ranks only", "begin_step"}).match(output) == full_determinism);
}

/// Rank 1 fails in forward in the first step and in backward in the second. The third has a NaN.
const RankProgram failing("data parallel: failing", [](Group& group, const Json&) {
  OneWeight model(group.device());
  auto calls = model.register_buffer("calls", torch::zeros({}, group.device()));
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  DataParallel parallel(group, model);
  Json skips;
  for (int step = 0; step < 4; ++step) {
    for (const auto index : parallel.begin_step(step, 4)) {
      calls += 1;
      if (step == 0 && index == 2) {
        parallel.skip_update();
        break;
      }
      const auto loss = model.weight * (step == 2 && index == 3 ? NAN : 1);
      if (step == 1 && index == 2) fail_in_backward(loss);
      ignoring_failure([&] { parallel.backward_mean(loss, 1); });
    }
    skips.push_back(parallel.reduce().skip);
    optimizer.step();
  }
  return Json{skips, model.weight.item<double>(), calls.item<int>()};
});

TEST_CASE("a step that fails on one rank leaves no gradient on any, and the next is whole",
          "[train][device]") {
  const Json skips{Skip::requested, Skip::backward_failed, Skip::non_finite, Skip::none};
  CHECK(agreed(failing.run(2)) == Json{skips, 0, 1});
}

/// One micro-batch, so that two ranks are idle, and the models are reduced in the reverse order of their
/// backwards.
const RankProgram two_models("data parallel: two models", [](Group& group, const Json&) {
  OneWeight first(group.device()), second(group.device());
  DataParallel one(group, first), other(group, second);
  other.begin_step(0, 1);
  for ([[maybe_unused]] const auto index : one.begin_step(0, 1)) {
    one.backward_sum(2 * first.weight * second.weight, 1);
    other.backward_sum(5 * first.weight * second.weight, 1);
  }
  other.reduce();
  one.reduce();
  return Json{first.weight.grad().item<double>(), second.weight.grad().item<double>()};
});

TEST_CASE("two DataParallels share a group, and each gets its own loss's gradients", "[train][device]") {
  CHECK(agreed(two_models.run(3)) == Json{2, 5});
}

const RankProgram disagreeing("data parallel: disagreeing", [](Group& group, const Json&) {
  OneWeight model(group.device());
  const auto options =
      error_of<GroupError>([&] { DataParallel(group, model, {.max_grad_norm = 1 + group.rank()}); });
  DataParallel parallel(group, model);
  const auto count = error_of<GroupError>([&] { parallel.begin_step(0, 6 + group.rank()); });
  for ([[maybe_unused]] const auto index : parallel.begin_step(group.rank(), 2))
    parallel.backward_sum(model.weight * 1, 1);
  const auto step = error_of<GroupError>([&] { parallel.reduce(); });
  return Json{options, count, step, error_of<UsageError>([&] { parallel.reduce(); })};
});

TEST_CASE("ranks that tell DataParallel different things are refused", "[train]") {
  const auto errors = disagreeing.run(2)[0].get<std::vector<std::string>>();
  CHECK_THAT(errors[0], Says({"max_grad_norm differs", "rank 1: 2"}));
  CHECK_THAT(errors[1], Says({"micro_batches differs", "6", "7"}));
  CHECK_THAT(errors[2], Says({"not at the same update", "step 1", "step 2"}));
  CHECK_THAT(errors[3], Says({"failed halfway"}));
}

TEST_CASE("mistakes with DataParallel are explained, and change nothing", "[train]") {
  OneWeight model(torch::kCPU);
  const auto group = Group::single();
  CHECK_THROWS_MATCHES(DataParallel(group, model, {.expected_weight = 0}), OptionError,
                       Says({"expected_weight is 0"}));
  CHECK_THROWS_MATCHES(DataParallel(group, model, {.seed = 7}).reduce(), UsageError,
                       Says({"seed is 7", "begin_step"}));

  DataParallel parallel(group, model);
  CHECK_THROWS_MATCHES(parallel.begin_step(0, 0), OptionError, Says({"micro_batches is 0", "a micro_batch"}));
  parallel.begin_step(0, 2);
  CHECK_THROWS_MATCHES(parallel.backward_sum(torch::ones({}), 1), UsageError, Says({"detach()"}));
  CHECK_THROWS_MATCHES(parallel.backward_sum(model.weight * 1, -1), OptionError, Says({"weight is -1"}));
  parallel.backward_sum(model.weight * 1, 1);
  CHECK_THROWS_MATCHES(parallel.reduce(), UsageError, Says({"has 2", "backward for 1", "weight of 0"}));
  CHECK_THROWS_MATCHES(parallel.begin_step(1, 2), UsageError, Says({"within step 1", "reduce()"}));
  CHECK_THROWS_MATCHES(parallel.restore({}), UsageError, Says({"within step 1"}));
  parallel.backward_sum(model.weight * 3, 1);
  CHECK_THROWS_MATCHES(parallel.backward_sum(model.weight * 1, 1), UsageError, Says({"once more"}));
  CHECK(parallel.reduce().loss == 2);
  CHECK(model.weight.grad().item<double>() == 2);

  model.zero_grad();
  (model.weight * 1).backward();
  CHECK_THROWS_MATCHES(parallel.reduce(), UsageError, Says({"instead of loss.backward()"}));
}

TEST_CASE("DataParallel in a loop that says nothing of its steps", "[train]") {
  const auto group = Group::single();
  torch::nn::Linear model(4, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const auto my_micro_batches = torch::ones({6, 4}).split(2);
  const auto loss = [&](const torch::Tensor& batch) { return model(batch).square().mean(); };
  const auto before = loss(my_micro_batches[0]).item<double>();

  DataParallel parallel(group, model);
  for (const auto& batch : my_micro_batches) parallel.backward_mean(loss(batch), batch.size(0));
  parallel.reduce();  // the gradients are on the parameters
  optimizer.step();

  CHECK(loss(my_micro_batches[0]).item<double>() == Catch::Approx(0).margin(1e-6 * before + 1e-12));
}

TEST_CASE("DataParallel with every option, on a Loader's steps", "[train]") {
  torch::nn::Linear model(4, 1);
  const DataParallelOptions options{.full_determinism = false,
                                    .seed = 1,
                                    .max_grad_norm = 1.0,
                                    .max_non_finite = 3,
                                    .loss_scaler = LossScalerOptions{.initial_scale = 8},
                                    .expected_weight = 2,
                                    .reduction = {.overlap = false}};
  DataParallel parallel(Group::single(), model, options);
  InMemory dataset(torch::ones({8, 4}));
  std::int64_t steps_done = 0;
  for (auto& step : Loader(dataset, {.batch = 4, .micro_batch = 2, .loader = {.order = Order::pytorch}})) {
    CHECK(parallel.begin_step(steps_done++, step.micro_batches()).size() == 2);
    for (auto& batch : step) parallel.backward_sum(model(batch).sum(), batch.size(0));
    if (steps_done == 2) parallel.skip_update();
    const UpdateResult result = parallel.reduce();
    CHECK(result.skip != Skip::backward_failed);
    CHECK(result.applied() == (steps_done == 1));
  }
  CHECK(parallel.loss_scale() == 8);
  const DataParallel::State state = parallel.state();
  CHECK(state == UpdateState{.version = 1,
                             .nominal_weight = 2,
                             .non_finite_in_a_row = 0,
                             .scaler = {.scale = 8, .good_steps = 1}});
  parallel.restore({.scaler = {.scale = 4}});
  CHECK(parallel.loss_scale() == 4);
}

TEST_CASE("a loop of one's own saves memory", "[train]") {
  const auto group = lockstep::Group::single();
  torch::nn::Linear model(2, 2);
  model->to(torch::kBFloat16);
  lockstep::FusedAdamW optimizer(model->parameters(), 0.1);
  lockstep::DataParallel parallel(
      group, model, optimizer,
      {.full_determinism = true, .max_ranks = 8, .shard_optimizer = true, .master_weights = true});
  for (const auto index : parallel.begin_step(0, 16)) {
    const auto x = torch::full({2}, index, torch::kBFloat16);
    parallel.backward_mean(
        lockstep::recompute(model, [&](const auto& input) { return model(input); }, x).sum(), 1);
  }
  CHECK(parallel.update().applied());

  const lockstep::RunOptions run{.max_ranks = lockstep::BatchOptions{.max_ranks = 4}.max_ranks,
                                 .shard_optimizer = true};
  const lockstep::MemoryOptions options{
      .parameters = 1000,
      .micro_batches = 32,
      .world_size = 4,
      .full_determinism = true,
      .max_ranks = run.max_ranks,
      .shard_optimizer = run.shard_optimizer,
      .master_weights = lockstep::UpdateOptions{.master_weights = false}.master_weights,
      .moments = 2};
  const lockstep::RankMemory memory = lockstep::estimate_memory(options);
  CHECK(memory.weights == 4000);
  CHECK(memory.gradients == 4000);
  CHECK(memory.optimizer == 2000);
  CHECK(memory.total() == 10'000);
}

}  // namespace data_parallel_test
