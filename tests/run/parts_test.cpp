#include <lockstep/lockstep.hpp>

#include "support/toy.hpp"

namespace parts_test {
using namespace lockstep;
using namespace support;

/// Its history grows, and its table takes several pieces to send.
struct Walker {
  explicit Walker(std::int64_t index, c10::Device device)
      : place(torch::randn({3}, device)), table(torch::full({index == 2 ? 700'000 : 1}, index, at::kFloat)) {}

  void fields(auto&& field) {
    field("place", place);
    field("table", table);
    field("history", history);
  }

  at::Tensor place, table;
  std::vector<at::Tensor> history{};
};

/// The host moves its walkers between the steps that it asks for.
const RankProgram walking("parts: walking", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.micro_batch = 1,
                        .length = steps(6),
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments.value("directory", ""),
                                        .background = arguments.value("background", false)},
                        .stop = {.after_steps = arguments.value("stop", 6)}}));
  auto walkers = run.add_parts("walkers", arguments.value("count", 3),
                               [&](std::int64_t index) { return Walker(index, group.device()); });
  torch::nn::Linear model(3, 1);
  model->to(group.device());
  torch::optim::Adam optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);
  auto steps = run.steps(walkers);
  Json seen;
  const auto on_data = [&] {
    auto* step = steps.next();
    for (auto& walker : *step) {
      walker.place += torch::randn({3}, group.device());
      walker.table += torch::rand_like(walker.table);
      walker.history.push_back(walker.place.clone());
      step->gather("places", torch::stack(walker.history));
      step->add_sum("table", walker.table.sum());
    }
    const auto totals = step->totals();
    for (auto& walker : *step)
      step->backward_mean(model(walker.place - totals.rows.at("places").mean(0)).square().sum(), 1);
    step->update();
    seen["table"] = totals.metrics["table"];
    return steps.end_step();
  };
  do {
    for (auto& walker : walkers) walker.place *= 0.5;
  } while (on_data());
  seen["digest"] = weights_digest(model);
  seen["over"] = steps.next() == nullptr && !steps.end_step() &&
                 run.progress().samples == walkers.count() * run.progress().steps;
  return seen;
});

TEST_CASE("parts have the same bits on any layout, and come back on another", "[run][device][extra]") {
  const auto expected = walking.run(1)[0];
  CHECK(expected["over"] == true);
  CHECK(agreed(walking.run(4)) == expected);
  const TempDir folder, results;
  walking.run(4, {{"directory", folder.path()}, {"stop", 2}});
  walking.run(2, {{"directory", folder.path()}, {"stop", 4}, {"background", true}});
  CHECK_THAT(run(walking.command(2, {{"directory", folder.path()}, {"count", 4}}, results.path())).output,
             Says({"walkers was saved for 3 parts, and here there are 4"}));
  CHECK(agreed(walking.run(3, {{"directory", folder.path()}})) == expected);
}

TEST_CASE("a checkpoint of parts has the same bytes from any layout", "[run]") {
  const TempDir one, three;
  walking.run(1, {{"directory", one.path()}});
  walking.run(3, {{"directory", three.path()}});
  for (const auto* file : {"step-0000000006/manifest.json", "step-0000000006/tensors.safetensors"})
    CHECK((read_file(one / file) == read_file(three / file)));
}

/// A host with a clock of its own, which trains at every third tick.
const RankProgram ticking("parts: ticking", [](Group& group, const Json& arguments) {
  Toy toy(group,
          {.micro_batch = 1,
           .length = steps(6),
           .checkpoints = {.directory = arguments["directory"].get<std::string>(), .every = steps(2)}});
  auto parts = toy.run.add_parts("parts", 2, [](std::int64_t index) { return index; });
  int time = 0;
  toy.run.add("time", time);
  auto steps = toy.run.steps(parts);
  const auto first_time = time;
  while (time < arguments["until"].get<int>()) {
    if (++time % 3 != 0) continue;
    toy.train(*steps.next());
    if (!steps.end_step()) break;
  }

  return Json{first_time, toy.run.ending()};
});

TEST_CASE("a host that leaves its loop goes on from there, and hears of a run that had finished", "[run]") {
  const TempDir folder;
  const auto start = [&](int ranks, int until, const Json& expected) {
    const TempDir results;
    auto output =
        run_ok(ticking.command(ranks, {{"directory", folder.path()}, {"until", until}}, results.path()));
    CHECK(agreed(RankProgram::read_results(ranks, results.path())) == expected);
    return output;
  };
  start(3, 10, {0, Ending::none});
  CHECK_THAT(start(2, 18, {10, Ending::finished}), !Says({"had finished"}));
  CHECK_THAT(start(1, 18, {18, Ending::finished}), Says({"had finished"}));
}

struct Picky {
  int state() const { return value; }
  void restore(int saved) {
    if (saved > most) throw OptionError("too many");
    value = saved;
  }
  int value = 0, most = 0;
};

const RankProgram per_rank("parts: per rank", [](Group& group, const Json& arguments) {
  Toy toy(group, {.micro_batch = 1,
                  .length = steps(arguments["steps"]),
                  .checkpoints = {.directory = arguments["directory"].get<std::string>(),
                                  .allow_changes = arguments.value("allow", std::vector<std::string>())}});
  Picky own{.most = arguments.value("most", 100)};
  toy.run.add_per_rank("own", own);
  const auto error = error_of<OptionError>([&] {
    for (auto& step : toy.run.steps()) {
      toy.train(step);
      own.value += group.rank() + 1;
    }
  });
  return Json{own.value, toy.model.weight.item<double>(), error};
});

TEST_CASE("state of each rank comes back to it, and refuses another number of ranks", "[run][extra]") {
  const TempDir folder;
  per_rank.run(2, {{"directory", folder.path()}, {"steps", 2}});
  CHECK(per_rank.run(2, {{"directory", folder.path()}, {"steps", 3}})[1] == Json{6, -2, "no error"});
  CHECK_THAT(per_rank.run(3, {{"directory", folder.path()}, {"steps", 4}})[2][2].get<std::string>(),
             Says({"saved for 2 ranks", "there are 3", "add_parts"}));

  const auto refused = per_rank.run(2, {{"directory", folder.path()}, {"steps", 4}, {"most", 5}})[0];
  CHECK(refused[0] == 0);
  CHECK(refused[1] == 1);
  CHECK_THAT(refused[2].get<std::string>(), Says({"too many (on rank 1)"}));
  CHECK(per_rank.run(1, {{"directory", folder.path()}, {"steps", 4}, {"allow", {"own"}}})[0] ==
        Json{1, -3, "no error"});
}

const RankProgram unmade("parts: unmade", [](Group& group, const Json&) {
  Toy toy(group, {.micro_batch = 1});
  const auto failed = error_of<OptionError>([&] {
    toy.run.add_parts(
        "parts", 2, [](std::int64_t index) { return index == 1 ? throw OptionError("no licence") : index; });
  });
  const auto unequal = error_of<GroupError>(
      [&] { toy.run.add_parts("parts", 2 + group.rank(), [](std::int64_t index) { return index; }); });
  return Json{failed, unequal};
});

TEST_CASE("parts that one rank cannot make, or counts otherwise, fail on all", "[run]") {
  const auto errors = unmade.run(2)[0].get<std::vector<std::string>>();
  CHECK_THAT(errors[0], Says({"no licence (on rank 1)"}));
  CHECK_THAT(errors[1], Says({"count of parts differs"}));
}

TEST_CASE("mistakes with parts and passes are explained", "[run]") {
  const TempDir folder;
  Toy toy(Group::single(), {.batch = 4, .micro_batch = 2, .checkpoints = {.directory = folder.path()}});
  const auto index_of = [](std::int64_t index) { return index; };
  CHECK_THROWS_MATCHES(toy.run.add_parts("none", 0, index_of), OptionError, Says({"0 parts"}));
  auto two = toy.run.add_parts("two", 2, index_of), three = toy.run.add_parts("three", 3, index_of);
  CHECK_THROWS_MATCHES(two[2], OptionError, Says({"index is 2"}));
  CHECK_THROWS_MATCHES(toy.run.steps(three), OptionError, Says({"batch is", "give 6"}));
  {
    auto steps = toy.run.steps(two);
    CHECK_THROWS_MATCHES(steps.end_step(), UsageError, Says({"next() first"}));
    auto& step = *steps.next();
    CHECK_THROWS_MATCHES(step.repeat(), UsageError, Says({"no pass to repeat"}));
    for (auto& part : step) {
      step.add_sum("parts", 10);
      if (part == 1) break;
    }
    CHECK_THROWS_MATCHES(step.totals(), UsageError, Says({"left early"}));
    for ([[maybe_unused]] auto& part : step) step.add_sum("parts", 1);
    CHECK(step.totals().metrics["parts"] == 2);
    for (auto& part : step) step.gather("parts", torch::tensor({part}));
    step.skip_update();
    CHECK(told_by([&] { step.update(); }).empty());
    CHECK_THROWS_MATCHES(steps.end_step(), UsageError, Says({"call step.totals()"}));
    step.totals();
    CHECK(steps.end_step());
    toy.run.checkpoint();
    CHECK(newest_checkpoint(folder.path())->step == 1);
    for (auto& part : *steps.next()) ++part;
  }
  CHECK_THROWS_MATCHES(toy.run.checkpoint(), UsageError, Says({"step 2", "its parts are ahead"}));
}

struct Encoder : torch::nn::Module {
  /// Two views of each sample, which differ by their dropout.
  at::Tensor forward(const at::Tensor& ids) {
    const auto x = torch::stack({ids.sin(), ids.cos()}, 1).unsqueeze(1).expand({-1, 2, -1});
    return last(torch::dropout(first(x).tanh(), 0.3, true));
  }
  torch::nn::Linear first = register_module("first", torch::nn::Linear(2, 16));
  torch::nn::Linear last = register_module("last", torch::nn::Linear(16, 4));
};

at::Tensor contrastive_loss(const at::Tensor& views) {
  return torch::cross_entropy_loss(views.select(1, 0).mm(views.select(1, 1).t()),
                                   torch::arange(views.size(0), views.device()));
}

const RankProgram contrastive("passes: contrastive", [](Group& group, const Json& arguments) {
  constexpr std::int64_t micro_batch = 2;
  Run run(group,
          quiet({.batch = 5, .micro_batch = micro_batch, .length = steps(1), .full_determinism = true}));
  Encoder model;
  model.to(group.device());
  torch::optim::SGD optimizer(model.parameters(), 1.0);
  run.attach("model", model, optimizer);
  Json seen;
  for (auto& step : run.steps(numbers(5))) {
    if (arguments["whole_batch"]) {
      std::vector<at::Tensor> views;
      for (auto& ids : step) views.push_back(model.forward(ids));
      const auto loss = contrastive_loss(torch::cat(views));
      return Json{{"loss", loss.item<double>()},
                  {"gradient", values_of(torch::autograd::grad({loss}, {model.first->weight})[0])}};
    }
    for (auto& ids : step) {
      const torch::NoGradGuard no_grad;
      step.gather("views", model.forward(ids));
    }
    const auto views = step.totals().rows.at("views").requires_grad_();
    const auto loss = contrastive_loss(views);
    const auto slopes = torch::autograd::grad({loss * step.size()}, {views})[0].split(micro_batch);
    for (auto& ids : step.repeat()) {
      // Has this micro-batch's share of the loss's value, and of its gradient.
      const auto share = (model.forward(ids) * slopes[step.micro_batch_index()]).sum();
      step.backward_sum(share - share.detach() + loss.detach() * ids.size(0), ids.size(0));
    }
    seen["loss"] = step.reduce().loss;
    seen["gradient"] = values_of(model.first->weight.grad());
    step.update();
  }
  return seen;
});

TEST_CASE("a repeated pass gives a contrastive loss the gradient of the whole batch",
          "[run][device][extra]") {
  const auto whole = contrastive.run(1, {{"whole_batch", true}})[0];
  const auto in_passes = contrastive.run(1, {{"whole_batch", false}})[0];
  const auto gradient = [](const Json& seen) {
    return torch::tensor(seen["gradient"].get<std::vector<double>>());
  };
  CHECK(gradient(whole).norm().item<double>() > 0.01);
  CHECK(gradient(in_passes).allclose(gradient(whole), 1e-4, 1e-6));
  CHECK(std::abs(in_passes["loss"].get<double>() - whole["loss"].get<double>()) < 1e-6);
  for (const int ranks : {2, 4}) CHECK(agreed(contrastive.run(ranks, {{"whole_batch", false}})) == in_passes);
}

struct Counter {
  std::int64_t count = 0;
  void fields(auto&& field) { field("count", count); }
};

TEST_CASE("a host connects, adds parts, and asks for steps", "[run]") {
  using namespace std::chrono_literals;
  const lockstep::BroadcastBytes broadcast = [](std::span<char> /*bytes*/, int /*root*/) {};
  const lockstep::ConnectOptions options{.device = lockstep::DeviceChoice::cpu,
                                         .backend = lockstep::Backend::gloo,
                                         .gpu = std::nullopt,
                                         .timeout = 1min,
                                         .start_timeout = 1min,
                                         .main_first_timeout = lockstep::LaunchOptions().main_first_timeout,
                                         .address = "localhost",
                                         .network_interface = "lo",
                                         .catch_signals = false,
                                         .keep_freed_memory = false,
                                         .exit_on_failure = false};
  lockstep::Connection connection = lockstep::connect(0, 1, broadcast, options);
  lockstep::Run run(connection.group(),
                    {.micro_batch = 1, .length = lockstep::steps(2), .report = {.progress = false}});
  torch::nn::Linear model(1, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);
  Counter calls;
  run.add_per_rank("calls", calls);
  lockstep::Parts<Counter> counters =
      run.add_parts("counters", 3, [](std::int64_t index) { return Counter{index}; });
  lockstep::Steps<lockstep::Parts<Counter>> steps = run.steps(counters);

  const auto train_on_new_data = [&] {
    lockstep::Step<Counter&>* step = steps.next();
    if (step == nullptr) return false;
    for (auto& counter : *step)
      step->backward_mean(model(torch::full({1}, counter.count, torch::kFloat)).square().sum(), 1);
    step->update();
    return steps.end_step();
  };
  CHECK(train_on_new_data());

  auto& step = *steps.next();
  for (auto& counter : step) step.gather("counts", torch::tensor({++counter.count}));
  const lockstep::StepTotals totals = step.totals();
  CHECK(totals.rows.at("counts").sum().item<int>() == 6);
  CHECK(!totals.metrics.contains("counts"));
  for ([[maybe_unused]] auto& counter : step.repeat()) step.backward_mean(model->weight.sum(), 1);
  step.update();
  CHECK(!train_on_new_data());
  CHECK(counters.count() == 3);
  CHECK(counters.size() == 3);
  CHECK(counters.first() == 0);
  CHECK(counters.rank_of(2) == 0);
  CHECK(counters[2].count == 3);

  connection.close();
}

}  // namespace parts_test
