#include "support/faults.hpp"
#include "support/training.hpp"

namespace sharding_test {
using namespace lockstep;
using namespace support;

/// Has buffers, two types, a large parameter, a transposed one, and some that are frozen, empty or seldom
/// used.
struct Network : torch::nn::Module {
  Network(c10::Device device, at::ScalarType type) {
    to(device);
    wide->to(type);
    norm->bias.requires_grad_(false);
  }

  at::Tensor loss(const at::Tensor& ids) {
    auto x = first(torch::stack({ids.sin(), ids.cos()}, 1));
    x = torch::dropout(norm(torch::stack({x, x.square()}, 2)).sum(2), 0.25, true);
    if (ids[0].item<int>() % 5 == 0) x = x * sometimes.to(at::kFloat);
    return wide(x.mm(turned).to(wide->weight.dtype())).to(at::kFloat).square().mean();
  }

  torch::nn::Linear first = register_module("first", torch::nn::Linear(2, 40));
  torch::nn::BatchNorm1d norm = register_module("norm", torch::nn::BatchNorm1d(40));
  torch::nn::Linear wide = register_module("wide", torch::nn::Linear(90, 3000));
  at::Tensor turned = register_parameter("turned", torch::randn({90, 40}).t() / 8);
  at::Tensor sometimes = register_parameter("sometimes", torch::randn(40, at::kDouble));
  at::Tensor never = register_parameter("never", torch::randn(700));
  at::Tensor empty = register_parameter("empty", torch::randn(0));
};

/// Not LibTorch's own, so a checkpoint holds its archive.
struct Custom : torch::optim::RMSprop {
  using RMSprop::RMSprop;
};

std::unique_ptr<torch::optim::Optimizer> make_optimizer(const std::string& kind,
                                                        const std::vector<at::Tensor>& parameters) {
  if (kind == "Adagrad") return std::make_unique<torch::optim::Adagrad>(parameters, 0.01);
  if (kind == "custom") return std::make_unique<Custom>(parameters, 0.001);
  return std::make_unique<FusedAdamW>(parameters, 0.01);
}

const RankProgram training("sharding: run", [](Group& group, const Json& arguments) {
  const bool narrow = arguments.value("bf16", false);
  if (arguments.contains("hosts"))
    lockstep::detail::state_of(group).hosts =
        lockstep::detail::Hosts(arguments["hosts"].get<std::vector<std::string>>());
  Run run(group, quiet({.batch = BatchSchedule::parse("0:2 2:22"),
                        .micro_batch = 2,
                        .length = steps(7),
                        .precision = arguments.value("fp16", false) ? Precision::fp16 : Precision::fp32,
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments.value("directory", ""),
                                        .background = arguments.value("background", false)},
                        .stop = {.after_steps = arguments.value("stop", 7)},
                        .reduction = {.bucket_bytes = arguments.value("bucket", 8 << 20)},
                        .max_ranks = arguments.value("max_ranks", 4),
                        .shard_optimizer = arguments.value("shard", false)}));
  Network model(group.device(), narrow ? at::kBFloat16 : at::kFloat);
  const auto optimizer = make_optimizer(arguments.value("optimizer", ""), model.parameters());
  run.attach("model", model, *optimizer, constant(),
             {.max_grad_norm = 0.5, .loss_scaler = {.initial_scale = 1 << 19}, .master_weights = narrow});
  Json seen;
  for (auto& step : run.steps(numbers(61))) {
    for (auto& ids : step) step.backward_mean(model.loss(ids), ids.size(0));
    if (step.number() == 5) {
      step.reduce();
      for (const auto& parameter : model.parameters()) {
        if (parameter.grad().defined()) parameter.mutable_grad().div_(parameter.grad().abs().sum() + 1);
      }
    }
    seen["norm"] = fmt::format("{:a}", step.update().grad_norm);
    if (step.number() == 3) model.norm->bias.requires_grad_(true);
    if (step.number() == 4) model.wide->bias.data().clamp_(-0.05, 0.05);
  }
  seen["digest"] = weights_digest(model);
  seen["states"] =
      group.all_reduce(optimizer->state().size()) / (arguments.value("shard", false) ? 1 : group.size());
  return seen;
});

Json with(Json arguments, const Json& more) {
  arguments.update(more);
  return arguments;
}

TEST_CASE("sharding changes no bit, on any layout, and keeps each state once",
          "[train][device][slow][extra]") {
  const Json arguments =
      GENERATE(Json::object(), Json{{"fp16", true}, {"optimizer", "Adagrad"}, {"bucket", 40'000}});
  CAPTURE(arguments);
  const auto expected = training.run(1, arguments)[0];
  for (const int ranks : {2, 3, 5})
    CHECK(agreed(training.run(ranks, with(arguments, {{"shard", true}}))) == expected);
}

TEST_CASE("the placement of ranks on hosts changes no bit, with or without sharding",
          "[train][device][slow][extra]") {
  const Json arguments{{"bucket", 200'000}, {"max_ranks", 11}};
  const auto expected = training.run(1, arguments)[0];
  for (const Json& hosts : {Json{"a", "b", "b", "b"}, Json{"a", "b", "c", "a"}}) {
    for (const bool shard : {false, true}) {
      CAPTURE(hosts, shard);
      CHECK(agreed(training.run(4, with(arguments, {{"hosts", hosts}, {"shard", shard}}))) == expected);
    }
  }
}

TEST_CASE("sharding may change at a resume, and a checkpoint's bytes do not show it",
          "[train][device][slow][extra]") {
  const Json arguments = GENERATE(Json{{"bf16", true}}, Json{{"bf16", true}, {"optimizer", "custom"}});
  CAPTURE(arguments);
  const TempDir unbroken, broken;
  const auto expected = training.run(1, with(arguments, {{"directory", unbroken.path()}}))[0];
  const auto saving = with(arguments, {{"directory", broken.path()}, {"shard", true}});
  training.run(3, with(saving, {{"stop", 2}, {"background", true}}));
  training.run(2, with(saving, {{"stop", 4}, {"shard", false}}));
  training.run(2, with(saving, {{"stop", 5}}));
  CHECK(agreed(training.run(3, saving)) == expected);
  const auto* tensors = "step-0000000007/tensors.safetensors";
  if (!arguments.contains("optimizer")) CHECK((read_file(unbroken / tensors) == read_file(broken / tensors)));
}

TEST_CASE("max_ranks decides the bits, so a resume compares it", "[train]") {
  const TempDir folder, results;
  CHECK(training.run(1, {{"directory", folder.path()}})[0] != training.run(1, {{"max_ranks", 1}})[0]);
  const auto refused =
      run(training.command(2, {{"directory", folder.path()}, {"max_ranks", 1}}, results.path()));
  CHECK(refused.status == 1);
  CHECK_THAT(refused.output,
             Says({"max_ranks is 4 in the checkpoint and 1 here", "1 of the 2 ranks get no samples"}));
}

/// The third step's backward throws on the rank that has its last micro-batch.
const RankProgram own_loop("sharding: own loop", [](Group& group, const Json& arguments) {
  set_seed(0);
  Network model(group.device(), at::kBFloat16);
  torch::optim::Adam optimizer(model.parameters(), 0.01);
  DataParallel parallel(group, model, optimizer,
                        {.full_determinism = arguments.value("exact", true),
                         .seed = 1,
                         .max_grad_norm = 1.0,
                         .max_ranks = 4,
                         .shard_optimizer = arguments["shard"],
                         .master_weights = true});
  Checkpointer checkpointer(group, {.directory = arguments.value("directory", "")});
  checkpointer.add("model", model);
  checkpointer.add("optimizer", model, optimizer);
  checkpointer.add("parallel", parallel);
  Json seen;
  const int stop = arguments.value("stop", 5);
  for (auto step = checkpointer.resume().value_or(0); step < stop; ++step) {
    for (const auto index : parallel.begin_step(step, 9)) {
      const auto loss = model.loss(torch::arange(2., group.device()) + index + step);
      if (step == 2 && index == 8) fail_in_backward(loss);
      ignoring_failure([&] { parallel.backward_mean(loss, 2); });
    }
    const auto result = parallel.update();
    if (result.applied() == (step == 2)) throw std::runtime_error("the wrong step was skipped");
    seen["loss"] = result.loss;
  }
  checkpointer.save(stop);
  seen["digest"] = weights_digest(model);
  return seen;
});

TEST_CASE("DataParallel shards its optimizer, past a failed step and across a resume", "[train][device]") {
  const auto expected = own_loop.run(1, {{"shard", false}})[0];
  const TempDir folder;
  own_loop.run(3, {{"shard", true}, {"directory", folder.path()}, {"stop", 2}});
  CHECK(agreed(own_loop.run(2, {{"shard", true}, {"directory", folder.path()}})) == expected);
  const double inexact = agreed(own_loop.run(3, {{"shard", true}, {"exact", false}}))["loss"];
  CHECK(std::abs(inexact / expected["loss"].get<double>() - 1) < 0.01);
}

TEST_CASE("master weights keep updates that 16 bits would round away", "[train]") {
  const bool master_weights = GENERATE(false, true);
  OneWeight model(torch::kCPU);
  model.to(at::kBFloat16);
  torch::optim::SGD optimizer(model.parameters(), 1.0 / 1024);
  DataParallel parallel(Group::single(), model, optimizer, {.master_weights = master_weights});
  const auto train = [&] {
    for (int step = 0; step < 128; ++step) {
      parallel.backward_mean(model.weight * 1, 1);
      parallel.update();
    }
    return model.weight.item<double>();
  };
  CHECK(train() == (master_weights ? 0.875 : 1));
  model.weight.data().fill_(2);
  CHECK(train() == (master_weights ? 1.875 : 2));
  CHECK(model.weight.scalar_type() == at::kBFloat16);
  CHECK_THROWS_MATCHES(parallel.reduce(), UsageError, Says({"call update()"}));
  CHECK_THROWS_MATCHES(DataParallel(Group::single(), model, {.shard_optimizer = true}), OptionError,
                       Says({"needs the optimizers"}));
}

struct Secretive : torch::optim::SGD {
  using SGD::SGD;
  at::Tensor step(LossClosure /*closure*/) override { return {}; }
};

const RankProgram secretive("sharding: secretive", [](Group& group, const Json&) {
  OneWeight model(group.device());
  Secretive optimizer(model.parameters(), 1.0);
  DataParallel parallel(group, model, optimizer, {.shard_optimizer = true});
  parallel.backward_mean(model.weight * 1, 1);
  return Json(parallel.update().loss);
});

TEST_CASE("an optimizer whose state cannot be found is not sharded", "[train]") {
  const TempDir results;
  CHECK_THAT(run(secretive.command(2, Json::object(), results.path())).output,
             Says({"keeps nothing in state()"}));
}

/// A field of a file in /proc/self.
double own_statistic(const char* file, const std::string& field) {
  const auto text = read_file(std::string("/proc/self/") + file);
  return std::stod(text.substr(text.find(field) + field.size()));
}

/// Returns the growth of its peak memory in MiB, and the bytes that it writes in a step.
const RankProgram measured("sharding: measured", [](Group& group, const Json& arguments) {
  const double before = own_statistic("status", "VmHWM:");
  Run run(group, quiet({.batch = 16,
                        .micro_batch = 1,
                        .length = steps(arguments.value("steps", 2)),
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments.value("directory", "")},
                        .reduction = {.bucket_bytes = 2 << 20},
                        .max_ranks = arguments["lean"] ? std::optional(4) : std::nullopt,
                        .shard_optimizer = arguments["lean"]}));
  torch::nn::Sequential model;
  for (int layer = 0; layer < arguments.value("layers", 48); ++layer)
    model->push_back(torch::nn::Linear(500, 500));
  FusedAdamW optimizer(model->parameters(), 1e-3);
  run.attach("model", model, optimizer);
  double sent = 0;
  for (auto& step : run.steps()) {
    sent = -own_statistic("io", "wchar:");
    for ([[maybe_unused]] auto& positions : step)
      step.backward_mean(model->forward(torch::randn({1, 500})).square().mean(), 1);
    step.update();
    sent += own_statistic("io", "wchar:");
  }
  return Json{group.all_reduce((own_statistic("status", "VmHWM:") - before) / 1024, Reduce::max),
              group.all_reduce(sent)};
});

TEST_CASE("a rank takes the memory that plan prints, also in a save and a resume", "[train][memory]") {
  std::map<bool, Json> results;
  for (const bool lean : {false, true}) {
    const auto printed =
        run_ok(Arguments{example("plan"), "--steps", "2", "--batch", "16", "--micro-batch", "1", "--nproc",
                         "4", "--full-determinism", "--parameters", std::to_string(40 * 501 * 500)} +
               (lean ? Arguments{"--max-ranks", "4", "--shard-optimizer"} : Arguments()));
    const double planned = std::stod(printed.substr(printed.find("LibTorch: ") + 10));
    results[lean] = measured.run(4, {{"lean", lean}})[0];
    const double growth =
        results[lean][0].get<double>() - measured.run(4, {{"lean", lean}, {"layers", 8}})[0][0].get<double>();
    CAPTURE(lean, planned, growth);
    // With sharding, gaps in the heap add 1 to 13 MiB, by the ranks' timing. A copy of the weights adds 38.
    CHECK(growth > 0.9 * planned);
    CHECK(growth < (lean ? 1.2 : 1.1) * planned);
  }
  CAPTURE(results);
  CHECK(results[false][1].get<double>() > 48e6);
  CHECK(results[true][1].get<double>() < 1.01 * results[false][1].get<double>());

  // A copy of the weights would take 46 MiB.
  const TempDir folder;
  for (const int steps : {2, 4})
    CHECK(measured.run(4, {{"lean", true}, {"directory", folder.path()}, {"steps", steps}})[0][0]
              .get<double>() < results[true][0].get<double>() + 24);
}

TEST_CASE("a checkpoint has the master weights, whichever group it was given", "[train]") {
  const TempDir folder;
  const auto train_to = [&](std::int64_t last, const std::filesystem::path& directory) {
    OneWeight model(torch::kCPU);
    model.to(at::kBFloat16);
    torch::optim::AdamW optimizer(model.parameters(), 1.0 / 1024);
    DataParallel parallel(Group::single(), model, optimizer, {.master_weights = true});
    Checkpointer checkpoints(Group::single(), {.directory = directory});
    checkpoints.add("model", model);
    checkpoints.add("optimizer", model, optimizer);
    for (auto step = checkpoints.resume().value_or(0); step < last; ++step) {
      parallel.backward_mean(model.weight * 1, 1);
      parallel.update();
    }
    checkpoints.save(last);
    return read_file(newest_checkpoint(directory)->path / "tensors.safetensors");
  };
  const auto unbroken = train_to(20, folder / "unbroken");
  CHECK_THAT(unbroken, Says({"optimizer/0/masters/weight"}));
  train_to(7, folder / "resumed");
  CHECK(train_to(20, folder / "resumed") == unbroken);
}

const RankProgram saving_alone("saving_alone", [](Group& group, const Json& arguments) -> Json {
  OneWeight model(group.device());
  torch::optim::AdamW optimizer(model.parameters());
  const DataParallel parallel(group, model, optimizer, {.shard_optimizer = true});
  Checkpointer checkpoints(Group::single(), {.directory = arguments["directory"].get<std::string>() +
                                                          std::to_string(group.rank())});
  checkpoints.add("model", model);
  checkpoints.add("optimizer", model, optimizer);
  return error_of<UsageError>([&] { checkpoints.save(1); });
});

TEST_CASE("one rank cannot save a sharded optimizer by itself", "[train]") {
  const TempDir folder;
  CHECK_THAT(agreed(saving_alone.run(2, {{"directory", folder / "rank"}})).get<std::string>(),
             Says({"sharded among 2 ranks", "the group that trains"}));
}

}  // namespace sharding_test
