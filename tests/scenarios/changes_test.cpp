#include <lockstep/lockstep.hpp>
#include <lockstep/run/number_flags.hpp>

#include "support/files.hpp"
#include "support/toy.hpp"

namespace changes_test {
using namespace lockstep;
using namespace support;
using Numbers = std::vector<double>;

/// One start of a program whose weight has the gradient 1.
struct Start {
  RunOptions options{.batch = 8, .micro_batch = 8};
  std::int64_t size = 64;
  torch::optim::SGDOptions sgd{1.0};
  LrSchedule schedule = linear();
  UpdateOptions update{};
  std::function<void(ScheduledTrainee<LrSchedule>&, torch::optim::Optimizer&, std::int64_t)> after_update{};

  Numbers rates{}, samples{};
  double weight_decay = 0;
  std::string told{};

  Start& until(std::optional<std::int64_t> step, const Group& group = Group::single()) {
    options.stop.after_steps = step;
    options.loader.shuffle = false;
    rates = samples = {};
    told = told_by([&] {
      Run run(group, quiet(options));
      OneWeight model(group.device());
      torch::optim::SGD optimizer(model.parameters(), sgd);
      auto trainee = run.attach("model", model, optimizer, schedule, update);
      for (auto& each : run.steps(numbers(size))) {
        for (auto& batch : each) {
          each.backward_mean(model.weight * 1, batch.size(0));
          std::ranges::copy(values_of(batch), std::back_inserter(samples));
        }
        rates.push_back(each.update().lr);
        if (after_update) after_update(trainee, optimizer, each.number());
      }
      weight_decay =
          static_cast<torch::optim::SGDOptions&>(optimizer.param_groups()[0].options()).weight_decay();
    });
    return *this;
  }
};

struct Saving : Start {
  TempDir folder;

  explicit Saving(Amount length) {
    options.length = length;
    options.checkpoints.directory = folder.path();
  }
};

TEST_CASE("a new rate or option is refused until it is allowed, and then takes effect", "[run]") {
  Saving start(steps(9));
  start.schedule = constant();
  start.sgd.lr(0.01).weight_decay(0.5);
  start.until(1);
  start.sgd.lr(0.001).weight_decay(0.25);
  CHECK_THROWS_MATCHES(
      start.until(3), OptionError,
      Says({"lr is 0.01 in the checkpoint and 0.001 here", "0.5 in the checkpoint and 0.25 here",
            "--allow-change lr --allow-change weight_decay"}));
  start.options.checkpoints.allow_changes = {"lr", "weight_decay"};
  CHECK(start.until(3).rates == Numbers{0.001, 0.001});
  CHECK(start.weight_decay == 0.25);
  CHECK_THAT(start.told, Says({"takes effect"}) && !Says({"warning"}));
  start.options.checkpoints.allow_changes = {};
  CHECK(start.until(4).rates == Numbers{0.001});
  CHECK(start.told.empty());
}

TEST_CASE("another optimizer, with other groups, takes its own rate when that is allowed", "[run]") {
  Saving start(steps(4));
  start.until(2);
  const auto resume = [&](const std::vector<std::string>& allowed, bool split) {
    start.options.checkpoints.allow_changes = allowed;
    Run run(Group::single(), quiet(start.options));
    OneWeight model(torch::kCPU);
    torch::optim::Adam first(model.parameters(), 0.25), second(std::vector<at::Tensor>{}, 0.25);
    const auto trainee =
        run.attach("model", model, split ? Optimizers(first, second) : Optimizers(first), linear());
    (void)run.steps(numbers(64));
    return trainee.scheduler().lr();
  };
  CHECK_THROWS_MATCHES(resume({"model/optimizer"}, false), OptionError,
                       Says({"is 1 in the checkpoint and 0.25 here"}));
  CHECK(resume({"model/optimizer", "lr"}, false) == 0.125);
  CHECK_THROWS_MATCHES(resume({"model/optimizer"}, true), OptionError, Says({"--allow-change lr"}));
  CHECK(resume({"model/optimizer", "lr"}, true) == 0.125);
}

TEST_CASE("a loop of one's own refuses a new option too, and can switch on one that needs state",
          "[checkpoint]") {
  const TempDir folder;
  const auto step = [&](const torch::optim::AdamOptions& options, const std::vector<std::string>& allowed) {
    OneWeight model(torch::kCPU);
    torch::optim::Adam optimizer(model.parameters(), options);
    Checkpointer checkpoints(Group::single(), {.directory = folder.path(), .allow_changes = allowed});
    checkpoints.add("model", model);
    checkpoints.add("optimizer", model, optimizer);
    const auto done = checkpoints.resume().value_or(0);
    (model.weight * 1).backward();
    optimizer.step();
    checkpoints.save(done + 1);
    return model.weight.item<double>();
  };
  CHECK(step(0.5, {}) == Catch::Approx(0.5));
  CHECK_THROWS_MATCHES(step(0.25, {}), OptionError, Says({"lr of optimizer", "0.5", "0.25"}));
  CHECK(step(torch::optim::AdamOptions(0.25).amsgrad(true), {"lr", "amsgrad"}) == Catch::Approx(0.25));
}

TEST_CASE("new peaks last, also across a resume", "[run]") {
  Saving start(steps(8));
  start.schedule = constant();
  start.after_update = [](auto& trainee, auto& /*optimizer*/, std::int64_t step) {
    if (step == 2) trainee.scheduler().set_peaks({0.5});
  };
  CHECK(start.until(3).rates == Numbers{1, 1, 0.5});
  CHECK(start.until(5).rates == Numbers{0.5, 0.5});
  CHECK(start.told.empty());
}

const RankProgram changes_batch("changes_batch", [](Group& group, const Json& arguments) {
  Start start;
  start.options = {.batch = arguments["batch"].get<int>(),
                   .micro_batch = 8,
                   .length = epochs(8),
                   .checkpoints = {.directory = arguments["directory"], .allow_changes = {"batch"}}};
  return Json(start.until(arguments["stop"], group).rates);
});

TEST_CASE("after a change of the batch, the rate goes on from where it was to the end of the run",
          "[run][device]") {
  const auto [before, after] = GENERATE(std::pair{8, 32}, std::pair{32, 8});
  const TempDir folder;
  const auto rates_on = [&](int ranks, int batch, int stop) {
    return agreed(changes_batch.run(ranks, {{"directory", folder.path()}, {"batch", batch}, {"stop", stop}}))
        .get<Numbers>();
  };
  rates_on(1, before, 256 / before);
  auto rates = rates_on(2, after, 256 / before + 3);
  std::ranges::copy(rates_on(1, after, 1000), std::back_inserter(rates));
  CHECK(rates == values_of(torch::arange(256, 0, -after) / 512));
}

TEST_CASE("after a change of the dataset's size, the epochs that are left have the new size", "[run]") {
  const auto [before, stop, after, left, first] = GENERATE(table<int, int, int, std::size_t, double>(
      {{24, 6, 80, 20, 0}, {80, 20, 24, 6, 0}, {24, 7, 80, 19, 8}, {80, 25, 24, 3, 0}}));
  Saving start(epochs(4));
  start.size = before;
  start.until(stop);
  start.size = after;
  start.options.checkpoints.allow_changes = {GENERATE("dataset size", "data")};
  CHECK(start.until({}).rates.size() == left);
  CHECK(start.samples.front() == first);
  CHECK(start.rates.back() == Catch::Approx(8.0 / static_cast<double>(8 * (stop + left))));
}

TEST_CASE("a cap or a dropped tail that comes into force ends the epoch at once", "[run]") {
  Saving start(epochs(2));
  start.size = 20;
  start.until(2);
  start.options.checkpoints.allow_changes = {"epoch_end", "max_steps_per_epoch"};
  if (GENERATE(true, false)) {
    start.options.epoch_end = EpochEnd::drop;
  } else {
    start.options.max_steps_per_epoch = 2;
  }
  CHECK(start.until({}).samples == values_of(torch::arange(16)));
  CHECK(start.rates == Numbers{0.5, 0.25});
}

TEST_CASE("whatever else the program asks for is compared at a resume, with both values", "[run]") {
  Saving start(steps(8));
  start.until(1);
  start.options.settings = {.match_if_saved = {{"heads", "1"}}, .may_change = {{"dropout", "0.1"}}};
  CHECK(start.until(2).told.empty());

  start.options.settings.match_if_saved = {{"heads", "4"}};
  CHECK_THROWS_MATCHES(start.until(3), OptionError, Says({"heads is 1 in the checkpoint and 4 here"}));
  start.options.settings = {.may_change = {{"dropout", "0.2"}}};
  start.schedule = constant();
  start.update.max_grad_norm = 3;
  start.options.length = steps(9);
  start.options.checkpoints.allow_changes = {"schedule", "max_grad_norm"};
  CHECK(start.until(3).rates == Numbers{1});
  CHECK_THAT(start.told, Says({"dropout is 0.1 in the checkpoint and 0.2 here",
                               "linear() in the checkpoint and constant() here",
                               "max_grad_norm of model is none in the checkpoint and 3 here",
                               "steps(8) in the checkpoint and steps(9) here"}));
}

TEST_CASE("another callable, module option or dataset in memory is refused at a resume", "[run]") {
  const TempDir folder;
  const auto start = [&](double value) {
    return told_by([&] {
      Run run(Group::single(), quiet({.micro_batch = 1, .checkpoints = {.directory = folder.path()}}));
      torch::nn::Sequential model(torch::nn::Linear(1, 1), torch::nn::Dropout(value));
      torch::optim::SGD optimizer(model->parameters(), 1.0);
      run.attach("model", model, optimizer, [value](std::int64_t) { return value; });
      (void)run.steps(InMemory(torch::full({3}, value)));
      run.checkpoint();
    });
  };
  start(0.5);
  CHECK(start(0.5).empty());
  CHECK_THROWS_MATCHES(start(0.25), OptionError,
                       Says({"gives 0.5 in the checkpoint", "gives 0.25 here", "Dropout(p=0.5",
                             "Dropout(p=0.25", "the data have other values"}));
}

TEST_CASE("a run whose schedule ends before it does says so", "[run]") {
  Start start;
  start.options.length = steps(6);
  CHECK(start.until({}).told.empty());
  start.schedule = linear({.end = updates(2)});
  CHECK_THAT(start.until({}).told, Says({"rate is 0 at update 3", "end updates(2)", "ends later"}));
}

TEST_CASE("a resume with other files of the same lengths is refused", "[run][data]") {
  const TempDir folder;
  const auto resume = [&](const auto& dataset, const std::vector<std::string>& allowed = {}) {
    support::Toy toy(
        Group::single(),
        {.micro_batch = 1, .checkpoints = {.directory = folder / "data/saved", .allow_changes = allowed}});
    (void)toy.run.steps(dataset);
    toy.run.checkpoint();
  };
  if (GENERATE(true, false)) {
    write_file(folder / "data/a.txt", "one\ntwo\n");
    const auto lines = [&] { return TextLines(folder / "data", {.extensions = {}}); };
    CHECK_THAT(told_by([&] { resume(lines()); }), Says({"reading 1 file", "a.txt"}));
    write_file(folder / "data/a.txt", "one\r\ntwo");
    CHECK_THAT(told_by([&] { resume(lines()); }), Says({"leaving out step-0000000000"}));
    write_file(folder / "data/a.txt", "one\n2\n");
    CHECK_THROWS_MATCHES(resume(lines()), OptionError, Says({"data is ", "--allow-change data"}));
    CHECK_NOTHROW(resume(lines(), {"data"}));
  } else {
    write_file(folder / "data/a.bin", "\1\2\3\4\5\6");
    write_file(folder / "data/b.bin", "\6\5\4\3\2\1");
    const auto tokens = [&] { return hold_out(TokenFiles(folder / "data", {.context = 1}), 1).first; };
    resume(tokens());
    std::filesystem::rename(folder / "data/b.bin", folder / "data/c.bin");
    CHECK_NOTHROW(resume(tokens()));
    auto before = tokens();
    const auto state = Loader(before, {}).state();
    std::filesystem::rename(folder / "data/a.bin", folder / "data/d.bin");
    auto after = tokens();
    CHECK_THROWS_MATCHES(resume(after), OptionError, Says({"data is "}));
    CHECK_THROWS_MATCHES(Loader(after, {}).restore(state), OptionError, Says({"digest"}));
  }
}

TEST_CASE("a run that is changed on purpose", "[run]") {
  const support::TempDir folder;
  const auto& directory = folder.path();
  const auto group = lockstep::Group::single();
  const int heads = 4;
  for (const double lr : {0.1, 0.01}) {
    lockstep::Run run(group, {.micro_batch = 1,
                              .length = lockstep::steps(1000),
                              .checkpoints = {.directory = directory, .allow_changes = {"lr"}},
                              .settings = {.match_if_saved = {{"heads", std::to_string(heads)}}}});
    torch::nn::BatchNorm1d model(2), average(2);
    model->register_buffer("mask", torch::ones(2));
    model->register_buffer("tokens_per_expert", torch::zeros(2));
    torch::optim::SGD optimizer(model->parameters(), lr);
    const lockstep::BufferOptions buffers{.constant = {"mask"}, .summed = {"tokens_per_expert"}};
    const auto trainee = run.attach("model", lockstep::ModelRef(model, buffers), optimizer);
    run.add("average", lockstep::ModelRef(average));
    for (auto& step : run.steps()) {
      for (auto& positions : step) step.backward_sum(model->weight.sum(), positions.size);
      CHECK(step.update().lr == lr);
      lockstep::average_weights(average, torch::nn::BatchNorm1d(2), 0.01);
      trainee.scheduler().set_peaks({lr / 2});
      run.checkpoint();
      break;
    }
    CHECK(trainee.gradient_scale() == 1);
  }
}

}  // namespace changes_test
