// The examples with which the guides to the loop, its data and its reports open.
#include <lockstep/lockstep.hpp>

#include "support/files.hpp"

namespace loop_guides_test {

TEST_CASE("a run trains a classifier", "[guide]") {
  const auto group = lockstep::Group::single();

  lockstep::Run run(group, {.seed = 42, .batch = 64, .micro_batch = 16, .length = lockstep::epochs(3)});
  const auto points = torch::randn({1000, 8});
  lockstep::InMemory training(std::pair(points, points.argmax(1)));
  torch::nn::Linear model(8, 8);
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 0.5);
  run.attach("model", model, optimizer);

  for (auto& step : run.steps(training)) {
    for (auto& [inputs, labels] : step) {
      step.backward_mean(torch::cross_entropy_loss(model(inputs), labels), labels.size(0));
    }
    step.update();
  }
  CHECK(run.progress().steps == 48);
  CHECK(model(points).argmax(1).eq(points.argmax(1)).sum().item<std::int64_t>() > 700);
}

TEST_CASE("a sampler and DataParallel train without a run", "[guide]") {
  const auto group = lockstep::Group::single();

  lockstep::set_seed(42);
  const auto inputs = torch::randn({1000, 8});
  torch::nn::Linear model(8, 1);
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 0.1);

  lockstep::DistributedSampler sampler({.size = 1000, .layout = group.layout(), .batch_size = 32});
  lockstep::DataParallel parallel(group, model);
  while (sampler.epoch() < 3) {
    while (const auto batch = sampler.next_batch()) {
      const auto x = inputs.index_select(0, torch::tensor(batch->items)).to(group.device());
      parallel.backward_mean(torch::mse_loss(model(x), x.sum(1, true)), x.size(0));
      if (parallel.reduce().applied()) optimizer.step();
    }
  }
  CHECK(torch::mse_loss(model(inputs), inputs.sum(1, true)).item<double>() < 1e-3);
}

TEST_CASE("LibTorch's loader gives a step's micro-batches", "[guide]") {
  const auto group = lockstep::Group::single();
  lockstep::set_seed(42);
  auto dataset = torch::data::datasets::TensorDataset(torch::randn({1000, 8}))
                     .map(torch::data::transforms::Stack<torch::data::TensorExample>());
  torch::nn::Linear model(8, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  const auto loss = [&](const torch::Tensor& x) { return torch::mse_loss(model(x), x.sum(1, true)); };
  std::int64_t steps_done = 0;

  const lockstep::SamplerOptions options{
      .size = 1000, .layout = group.layout(), .remainder = lockstep::Remainder::uneven, .micro_batch = 8};
  const lockstep::TorchSampler sampler(options, lockstep::BatchSchedule(32));
  const auto loader = torch::data::make_data_loader(dataset, sampler, {});
  lockstep::DataParallel parallel(group, model, {.full_determinism = true, .seed = 42});
  for (auto& batch : sampler.epoch_of(*loader)) {
    const auto pieces = batch.data.to(group.device()).split(8);
    const auto own = parallel.begin_step(steps_done++, sampler.last_step().micro_batches);
    for (std::size_t k = 0; k < own.size(); ++k) parallel.backward_mean(loss(pieces[k]), pieces[k].size(0));
    if (parallel.reduce().applied()) optimizer.step();
  }
  CHECK(steps_done == 32);
  CHECK(loss(torch::randn({100, 8})).item<double>() < 1e-3);
}

TEST_CASE("a host's own clock is saved with its parts", "[guide]") {
  const support::TempDir folder;
  lockstep::Run run(
      lockstep::Group::single(),
      {.micro_batch = 1, .length = lockstep::steps(20), .checkpoints = {.directory = folder.path()}});
  torch::nn::Linear model(1, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.01);
  run.attach("model", model, optimizer);
  auto cells = run.add_parts("cells", 4, [](std::int64_t) { return torch::randn({1}); });

  std::int64_t time = 0;
  run.add("time", time);
  auto steps = run.steps(cells);  // restores the cells and the time
  while (time < 30) {
    for (auto& cell : cells) cell *= 0.9;
    if (++time % 3 != 0) continue;
    auto* step = steps.next();
    if (step == nullptr) break;
    for (auto& cell : *step) step->backward_mean(torch::mse_loss(model(cell), 0.9 * cell), 1);
    step->update();
    if (!steps.end_step()) break;
  }
  if (run.ending() == lockstep::Ending::none) run.checkpoint();
  CHECK(lockstep::list_checkpoints(folder.path()).back().step == 10);
}

TEST_CASE("the batch grows while the rate warms up and decays", "[guide]") {
  const auto group = lockstep::Group::single();
  lockstep::InMemory dataset(std::pair(torch::ones({1024, 8}), torch::ones({1024, 1})));

  const auto batch = lockstep::BatchSchedule::parse("0:16 256:64");
  lockstep::Run run(group, {.batch = batch, .micro_batch = 8, .length = lockstep::samples(1024)});
  torch::nn::Linear model(8, 1);
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer, lockstep::cosine({.warmup = lockstep::updates(10)}));

  for (auto& step : run.steps(dataset)) {
    for (auto& [x, y] : step) step.backward_mean(torch::mse_loss(model(x), y), x.size(0));
    step.update();
  }
  CHECK(run.progress().steps == 16 + 12);
  CHECK(optimizer.param_groups()[0].options().get_lr() < 1e-3);
}

struct NoisySquares {
  std::int64_t size() const { return 100; }

  std::pair<torch::Tensor, torch::Tensor> get(std::int64_t index, at::Generator& generator) const {
    const auto x = torch::full({1}, static_cast<double>(index) / 100);
    return {x + 0.01 * torch::randn({1}, generator), x.square()};
  }
};

TEST_CASE("a struct is a dataset", "[guide]") {
  const auto group = lockstep::Group::single();

  NoisySquares dataset;
  lockstep::Loader loader(dataset, {.seed = 42, .batch = 32, .micro_batch = 8}, group);
  std::int64_t seen = 0;
  for (auto& step : loader) {                     // one epoch
    for (auto& [x, y] : step) seen += x.size(0);  // up to 8 rows, on this rank's device
  }
  CHECK(seen == 100);
}

TEST_CASE("token files of unequal length make one epoch", "[guide]") {
  const auto group = lockstep::Group::single();
  const support::TempDir temporary;
  const auto& folder = temporary.path();
  support::write_file(folder / "long.bin", std::string(2 * (30 * 8 + 1), '\1'));
  support::write_file(folder / "short.bin", std::string(2 * (2 * 8 + 1), '\1'));

  lockstep::Run run(group, {.batch = 16, .micro_batch = 4, .length = lockstep::epochs(1)});
  lockstep::TokenFiles tokens(folder, {.context = 8, .raw = lockstep::RawTokens::uint16, .vocabulary = 512});
  torch::nn::Embedding model(512, 512);  // from a token to the next one's logits
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);

  for (auto& step : run.steps(tokens)) {
    for (auto& windows : step) {  // [4, 9]
      const auto inputs = windows.slice(1, 0, -1).flatten();
      const auto targets = windows.slice(1, 1).flatten();
      step.backward_mean(torch::cross_entropy_loss(model(inputs), targets), targets.numel());
    }
    step.update();
  }
  CHECK(run.progress().samples == 32);
}

TEST_CASE("a mixture gives a small source its share", "[guide]") {
  const auto group = lockstep::Group::single();

  const lockstep::InMemory web(torch::zeros({900, 1})), code(torch::ones({100, 1}));
  lockstep::Concatenated dataset(std::vector{web, code});
  const lockstep::Mixture mixture({{"web", web.size(), 0.8}, {"code", code.size(), 0.2}},
                                  {{.from = 50'000, .weights = {0.5, 0.5}}});
  lockstep::Loader loader(dataset, {.batch = 50, .loader = {.sampling = mixture}}, group);
  std::int64_t from_code = 0;
  for (auto& step : loader) {  // 1000 samples, about 200 of them code
    for (auto& x : step) from_code += x.sum().item<std::int64_t>();
  }
  CHECK(from_code >= 198);
  CHECK(from_code <= 202);
}

TEST_CASE("a run trains in bf16 with a fused, sharded optimizer", "[guide]") {
  const auto group = lockstep::Group::single();
  lockstep::InMemory dataset(std::pair(torch::ones({64, 8}), torch::full({64, 1}, 10.0)));

  lockstep::Run run(group, {.batch = 64,
                            .micro_batch = 16,
                            .length = lockstep::steps(10),
                            .precision = lockstep::Precision::bf16,
                            .shard_optimizer = true});
  torch::nn::Linear model(8, 1);
  model->to(group.device());
  const auto adamw = torch::optim::AdamWOptions(0.1).weight_decay(0.01);
  lockstep::FusedAdamW optimizer(lockstep::weight_decay_groups(model->parameters(), adamw));
  run.attach("model", model, optimizer);

  for (auto& step : run.steps(dataset)) {
    for (auto& [x, y] : step) step.backward_mean(torch::mse_loss(model(x), y), x.size(0));
    step.update();
  }
  CHECK(model(torch::ones({1, 8})).item<double>() > 4);
}

TEST_CASE("metrics reach the log", "[guide]") {
  const auto group = lockstep::Group::single();
  const support::TempDir out;
  lockstep::InMemory dataset(std::pair(torch::ones({64, 8}), torch::ones({64, 1})));

  lockstep::Run run(group, {.batch = 64,
                            .micro_batch = 16,
                            .length = lockstep::steps(10),
                            .report = {.log = out / "log.jsonl", .tensorboard = out / "events"}});
  torch::nn::Linear model(8, 1);
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);

  for (auto& step : run.steps(dataset)) {
    for (auto& [x, y] : step) step.backward_mean(torch::mse_loss(model(x), y), x.size(0));
    step.log("grad_norm", step.update().grad_norm);
  }
  CHECK(support::read_file(out / "log.jsonl").find("\"grad_norm\":") != std::string::npos);
}

}  // namespace loop_guides_test
