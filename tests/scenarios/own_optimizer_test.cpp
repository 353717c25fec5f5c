// The optimizer is the user's, and an update does what the program says.
#include "support/line.hpp"

namespace own_optimizer_test {
using namespace lockstep;
using namespace support;
using Numbers = std::vector<double>;
namespace fs = std::filesystem;

/// The line, over epochs of two steps.
struct Line {
  explicit Line(RunOptions options, const fs::path& directory = {}, std::optional<std::int64_t> stop = {})
      : run(Group::single(), quiet([&] {
              options.micro_batch = 1;
              options.checkpoints.directory = directory;
              options.stop.after_steps = stop;
              return options;
            }())) {
    run.add("rates", rates);
  }

  void update(auto& step) {
    for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * 1, 1);
    rates.push_back(step.update().lr);
  }

  Numbers train(const std::function<void(Step<at::Tensor>&)>& after_update = {}) {
    for (auto& step : run.steps(numbers(2))) {
      update(step);
      if (after_update) after_update(step);
    }
    return rates;
  }

  void set_lr(double lr) { optimizer.param_groups()[0].options().set_lr(lr); }

  Run run;
  OneWeight model{torch::kCPU};
  torch::optim::SGD optimizer{model.parameters(), 0.1};
  Numbers rates;
};

TEST_CASE("with no schedule, a rate that the program sets lasts, also across a resume", "[run]") {
  const TempDir folder;
  for (const int stop : {GENERATE(5, 7), 20}) {
    Line line({.length = steps(20)}, folder.path(), stop);
    line.run.attach("model", line.model, line.optimizer, {.max_grad_norm = 2});
    line.train([&](auto& step) {
      if (step.number() == 5) line.set_lr(0.001);
    });
    if (stop == 20) CHECK(line.model.weight.item<double>() == near(0.485));
  }
}

TEST_CASE("with a schedule, a rate that the program sets is refused before an update has it", "[run]") {
  Line line({.length = steps(4)});
  const auto trainee = line.run.attach("model", line.model, line.optimizer, constant());
  CHECK_THROWS_MATCHES(trainee.scheduler().step(), UsageError, Says({"the run moves this scheduler"}));
  CHECK_THROWS_MATCHES(line.train([&](auto&) { line.set_lr(0.5); }), UsageError,
                       Says({"set to 0.5", "set_peaks"}));
  CHECK(line.model.weight.item<double>() == near(0.9));
}

TEST_CASE("LibTorch's StepLR gives the plain loop's rates, added or wrapped, also across a resume", "[run]") {
  Numbers plain;
  {
    OneWeight model(torch::kCPU);
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    torch::optim::StepLR scheduler(optimizer, 2, 0.5);
    for (int epoch = 0; epoch < 6; ++epoch, scheduler.step())
      plain.insert(plain.end(), 2, optimizer.param_groups()[0].options().get_lr());
  }
  const TempDir folder;
  const bool wrapped = GENERATE(true, false);
  Numbers rates;
  for (const int stop : {GENERATE(3, 6), 12}) {
    Line line({.length = epochs(6)}, folder.path(), stop);
    torch::optim::StepLR scheduler(line.optimizer, 2, 0.5);
    if (wrapped) {
      const PacedSchedule paced = per_epoch(std::ref(scheduler));
      line.run.attach("model", line.model, line.optimizer, paced);
    } else {
      line.run.attach("model", line.model, line.optimizer);
      line.run.add("scheduler", scheduler);
    }
    rates = line.train([&](auto& step) {
      if (!wrapped && step.ends_epoch()) scheduler.step();
    });
  }
  CHECK(rates == plain);
}

TEST_CASE("a LibTorch scheduler that both the run and the program step is refused", "[run]") {
  Line line({.length = epochs(2)});
  torch::optim::StepLR scheduler(line.optimizer, 2, 0.5);
  line.run.attach("model", line.model, line.optimizer, std::ref(scheduler));
  CHECK_THROWS_MATCHES(line.train([&](auto&) { scheduler.step(); }), UsageError, Says({"per_epoch"}));
}

TEST_CASE("schedules that go by stairs, steps or epochs", "[run]") {
  const auto factors_of = [](const auto& schedule) {
    const TempDir folder;
    Numbers factors;
    for (const int stop : {3, 8}) {
      Line line({.length = epochs(4)}, folder.path(), stop);
      line.set_lr(1);
      line.run.attach("model", line.model, line.optimizer, schedule);
      factors = line.train([](auto& step) {
        if (step.number() == 1) step.skip_update();
      });
    }
    return factors;
  };
  CHECK(factors_of(step_decay({.every = epochs(2), .factor = 0.5})) ==
        Numbers{1, 1, 1, 1, 0.5, 0.5, 0.5, 0.5});
  CHECK(factors_of(multi_step_decay({.milestones = {epochs(1), epochs(3)}, .factor = 0.5})) ==
        Numbers{1, 1, 0.5, 0.5, 0.5, 0.5, 0.25, 0.25});
  CHECK(factors_of(exponential_decay({.warmup = updates(1), .factor = 0.5})) ==
        Numbers{0, 1, 0.5, 0.5, 0.25, 0.25, 0.125, 0.125});
  CHECK(factors_of(per_epoch(linear())) == Numbers{1, 1, 0.75, 0.75, 0.5, 0.5, 0.25, 0.25});
  CHECK(factors_of(per_step([](std::int64_t step) { return 8.0 - static_cast<double>(step); })) ==
        Numbers{8, 7, 6, 5, 4, 3, 2, 1});
  CHECK_THROWS_MATCHES(factors_of(per_epoch(linear({.warmup = updates(3)}))), OptionError,
                       Says({"updates(3)", "give epochs"}));
}

TEST_CASE("the stairs are PyTorch's", "[train][extra]") {
  const auto expected = Json::parse(run_ok({peer("python"), "-W", "ignore", "-c", R"(
import torch
from torch.optim.lr_scheduler import ExponentialLR, MultiStepLR, StepLR
def rates(kind, *options):
    scheduler = kind(torch.optim.SGD([torch.ones(1)], 0.1), *options)
    return [(scheduler.get_last_lr()[0], scheduler.step())[0] for _ in range(12)]
print([rates(StepLR, 3, 0.3), rates(MultiStepLR, [2, 2, 7], 0.3), rates(ExponentialLR, 0.9)])
)"}));
  const std::array schedules{
      step_decay({.every = epochs(3), .factor = 0.3}),
      multi_step_decay({.milestones = {epochs(2), epochs(2), epochs(7)}, .factor = 0.3}),
      exponential_decay({.factor = 0.9})};
  for (std::size_t index = 0; index < schedules.size(); ++index) {
    Line line({.length = epochs(12)});
    line.run.attach("model", line.model, line.optimizer, schedules[index]);
    const auto rates = line.train();
    for (std::size_t step = 0; step < 24; ++step)
      CHECK(rates[step] == Catch::Approx(expected[index][step / 2].get<double>()).epsilon(1e-12));
  }
}

TEST_CASE("a decay ends with the run, however many updates its steps have", "[run]") {
  Line line({.length = GENERATE(steps(4), epochs(2), samples(4))});
  line.set_lr(1);
  OneWeight actor(torch::kCPU);
  torch::optim::SGD actors(actor.parameters(), 1.0);
  const auto first = line.run.attach("critic", line.model, line.optimizer, linear());
  const auto second = line.run.attach("actor", actor, actors, linear());
  Numbers critics_rates, actors_rates;
  for (auto& step : line.run.steps(numbers(2))) {
    for (int update = 0; update < 2; ++update) {
      for ([[maybe_unused]] auto& batch : step) step.backward_mean(first, line.model.weight * 1, 1);
      critics_rates.push_back(step.update(first).lr);
    }
    if (step.number() % 2 != 0) continue;
    for ([[maybe_unused]] auto& batch : step) step.backward_mean(second, actor.weight * 1, 1);
    actors_rates.push_back(step.update(second).lr);
  }
  CHECK(critics_rates == Numbers{1, 1, 0.75, 0.75, 0.5, 0.5, 0.25, 0.25});
  CHECK(actors_rates == Numbers{0.75, 0.25});
  CHECK(first.applied().updates == 8);
}

TEST_CASE("gradients that are clipped, read or applied before they are complete are refused",
          "[run][device]") {
  Run run(Group::single(device()), quiet({.batch = 2, .micro_batch = 1, .length = steps(1)}));
  OneWeight model(device());
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  const auto clip = [&] { return torch::nn::utils::clip_grad_norm_(model.parameters(), 1.0); };
  const Says too_early({"before it is complete", "max_grad_norm", "reduce()"});
  for (auto& step : run.steps()) {
    for ([[maybe_unused]] auto& batch : step) {
      optimizer.zero_grad();
      step.backward_mean(model.weight * 4, 1);
      CHECK_THROWS_MATCHES(clip(), UsageError, too_early);
      if (step.micro_batch_index() == 0) model.zero_grad();
    }
    CHECK_THROWS_MATCHES(clip(), UsageError, too_early);
    CHECK_THROWS_MATCHES(optimizer.step(), UsageError, too_early);
    CHECK_THROWS_MATCHES(model.weight.grad().mul_(2), UsageError, too_early);
    step.reduce();
    CHECK(clip() == 4);
    step.update();
  }
  CHECK(model.weight.item<double>() == near(0.9));
  CHECK(!model.weight.grad().defined());
}

TEST_CASE("a 16-bit weight learns from small updates, and goes on from a checkpoint that has no master",
          "[run]") {
  const TempDir folder;
  const auto train = [&](const fs::path& directory, std::int64_t stop, const UpdateOptions& update) {
    Run run(Group::single(),
            quiet({.micro_batch = 1,
                   .checkpoints = {.directory = directory, .allow_changes = {"master_weights"}},
                   .stop = {.after_steps = stop}}));
    OneWeight model(torch::kCPU);
    model.to(at::kBFloat16);
    torch::optim::AdamW optimizer(model.parameters(), torch::optim::AdamWOptions(1e-3).weight_decay(0));
    run.attach("model", model, optimizer, update);
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step) step.backward_mean(model.weight * 1, 1);
      step.update();
    }
    return model.weight.item<double>();
  };
  CHECK(train({}, 100, {}) == Catch::Approx(0.9).margin(0.004));
  CHECK(train(folder.path(), 10, {.master_weights = false}) == 1);
  CHECK(train(folder.path(), 110, {}) == Catch::Approx(0.9).margin(0.004));
}

TEST_CASE("a run in which nothing has any weight ends with an error", "[run]") {
  const auto [length, last] = GENERATE(std::pair{2000, 1000}, std::pair{5, 5});
  Line line({.length = steps(length)});
  line.run.attach("model", line.model, line.optimizer);
  const auto loop = [&] {
    for (auto& step : line.run.steps()) {
      for ([[maybe_unused]] auto& batch : step) step.backward_sum(line.model.weight * 0, 0);
      step.update();
    }
  };
  told_by([&] { CHECK_THROWS_MATCHES(loop(), UsageError, Says({"no backward had any weight", "mask"})); });
  CHECK(line.run.progress().steps == last);
}

TEST_CASE("an optimizer that gets another parameter, or has none with a gradient, is refused", "[run]") {
  Line line({.length = steps(4)});
  const auto unused = line.model.register_parameter("unused", torch::ones({}));
  if (GENERATE(true, false)) {
    line.run.attach("model", line.model, line.optimizer);
    const auto swap = [&](auto&) {
      line.optimizer.param_groups()[0].params()[0] = torch::ones({2}).requires_grad_();
    };
    CHECK_THROWS_MATCHES(line.train(swap), OptionError, Says({"[2]", "not the model's"}));
  } else {
    torch::optim::SGD idle({unused}, 0.1);
    line.run.attach("model", line.model, idle);
    CHECK_THROWS_MATCHES(line.train(), UsageError, Says({"no parameter of its optimizers has a gradient"}));
  }
}

struct Langevin : torch::optim::Adam {
  using Adam::Adam;
  at::Tensor step(LossClosure closure = nullptr) override {
    if (draws) param_groups_[0].params()[0].data().add_(torch::randn({}), 1e-3);
    return Adam::step(closure);
  }
  bool draws = false;
};

const RankProgram differs("ranks differ", [](Group& group, const Json& arguments) {
  const std::string by = arguments["by"];
  const auto other = [&](const char* what) { return by == what && group.rank() == 1; };
  Run run(group, quiet({.batch = 2, .micro_batch = 1, .length = steps(4), .shard_optimizer = true}));
  torch::nn::Embedding table(
      torch::nn::EmbeddingOptions(8, 4).max_norm(by == "max_norm" ? std::optional(0.5) : std::nullopt));
  torch::nn::Sequential model(table, torch::nn::Dropout(other("dropout") ? 0.5 : 0.1),
                              torch::nn::Linear(4, 1));
  model->to(group.device());
  Langevin optimizer(model->parameters(), other("lr") ? 0.2 : 0.1);
  optimizer.draws = by == "noise";
  run.attach("model", model, optimizer);
  for (auto& step : run.steps(InMemory(torch::arange(8).roll(other("data") ? 1 : 0)))) {
    for (auto& batch : step) step.backward_mean(model->forward(batch).mean(), 1);
    step.update();
  }
  return Json();
});

TEST_CASE(
    "ranks that differ in their rate, modules, data, weights or noise are refused, also with a sharded "
    "optimizer",
    "[run][device][extra]") {
  const auto [by, cause] = GENERATE(table<const char*, const char*>({{"lr", "different rates"},
                                                                     {"max_norm", "0.weight differs"},
                                                                     {"dropout", "p=0.5"},
                                                                     {"data", "other data than rank 0"},
                                                                     {"noise", "draws random numbers"}}));
  const TempDir folder;
  const auto outcome = run(differs.command(2, {{"by", by}}, folder.path()));
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output, Says({cause}));
}

TEST_CASE(
    "with only a micro-batch given, a step is one micro-batch, unless the run was started with steps of 1",
    "[run]") {
  const TempDir folder;
  const auto samples_after = [&](const BatchSchedule& batch, const fs::path& directory, std::int64_t stop) {
    LineProgram line(directory);
    line.options.batch = batch;
    line.options.micro_batch = 32;
    std::int64_t samples = 0;
    line.after_update = [&](Run& run, OneWeight&, std::int64_t) {
      return samples = run.progress().samples, false;
    };
    line.train(stop);
    return samples;
  };
  CHECK(samples_after({}, {}, 3) == 64);
  CHECK(samples_after(1, folder.path(), 3) == 2);
  CHECK(samples_after({}, folder.path(), 5) == 4);
}

}  // namespace own_optimizer_test
