// Cutting a step into micro-batches and ranks does not show.
#include <lockstep/data/torch_loader.hpp>

#include "support/line.hpp"

namespace hidden_cut_test {
using namespace lockstep;
using namespace support;
using Indices = std::vector<std::int64_t>;

const RankProgram normalises("normalises parts", [](Group& group, const Json& /*arguments*/) {
  Run run(group, quiet({.micro_batch = 2, .length = steps(2), .full_determinism = true}));
  torch::nn::BatchNorm1d norm(torch::nn::BatchNorm1dOptions(1).momentum(1.0));
  norm->to(group.device());
  const auto least = norm->register_buffer("least", torch::full({}, INFINITY, group.device()));
  const auto mask = norm->register_buffer("mask", torch::full({}, -INFINITY, group.device()));
  torch::optim::SGD optimizer(norm->parameters(), 0.1);
  run.attach("norm", norm, optimizer);
  Json seen;
  for (auto& step : run.steps(
           run.add_parts("means", 4, [](std::int64_t index) { return 10.0 * static_cast<double>(index); }))) {
    for (auto& mean : step) {
      least.clamp_max_(mean);
      step.backward_mean(norm(torch::full({2, 1}, mean, group.device())).sum(),
                         step.number() == 1 ? 2 : mean);
    }
    step.update();
    seen.push_back({norm->running_mean.item<double>(), least.item<double>(),
                    norm->num_batches_tracked.item<int>(), mask.isneginf().item<bool>()});
  }
  return seen;
});

TEST_CASE("a floating-point buffer takes the mean of the micro-batches' changes, weighted as the losses are",
          "[train][device]") {
  const auto seen = normalises.run(1)[0];
  CHECK(seen[0] == Json{15, 15, 1, true});
  CHECK(seen[1][0].get<double>() == near(1400.0 / 60));
  CHECK(agreed(normalises.run(3)) == seen);
}

TEST_CASE("a buffer of integers that micro-batches change in different ways must be declared", "[train]") {
  Run run(Group::single(), quiet({.batch = 2, .micro_batch = 1, .length = steps(1)}));
  OneWeight model(torch::kCPU);
  const auto count = model.register_buffer("count", torch::zeros({}, at::kLong));
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  const auto loop = [&] {
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& batch : step)
        step.backward_mean(model.weight * count.add_(step.micro_batch_index()).item<double>(), 1);
      step.update();
    }
  };
  CHECK_THROWS_MATCHES(loop(), UsageError, Says({"buffer count", "declare it summed"}));
  CHECK(model.weight.item<double>() == 1);
}

/// The first loop of the guide to the components.
const RankProgram first_loop("first loop", [](Group& group, const Json& arguments) {
  set_seed(42);
  const std::int64_t size = arguments["size"];
  const auto clean = torch::randn({size, 8}), inputs = clean.clone();
  if (arguments.contains("norm")) inputs[7][0] = NAN;
  torch::nn::Sequential model(torch::nn::Linear(8, 8), torch::nn::Linear(8, 1));
  if (arguments.contains("norm")) model->push_back(torch::nn::BatchNorm1d(1));
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 0.01);
  DistributedSampler sampler({.size = size, .layout = group.layout(), .batch_size = 32});
  DataParallel parallel(group, model);
  const auto uses = torch::zeros({size});
  int steps = 0, applied = 0;
  while (sampler.epoch() < arguments["epochs"].get<int>()) {
    while (const auto batch = sampler.next_batch()) {
      const auto indices = torch::tensor(batch->items);
      const auto x = inputs.index_select(0, indices).to(group.device());
      parallel.backward_mean(torch::mse_loss(model->forward(x), x.sum(1, true)), x.size(0));
      if (parallel.reduce().applied()) optimizer.step(), ++applied;
      uses.index_add_(0, indices, torch::ones({indices.numel()}));
      ++steps;
    }
  }
  group.all_reduce(uses);
  model->eval();
  return Json{{"steps", steps},
              {"applied", applied},
              {"uses", {uses.min().item<int>(), uses.max().item<int>()}},
              {"finite", model->forward(clean.to(group.device())).isfinite().all().item<bool>()},
              {"digest", weights_digest(model)}};
});

TEST_CASE("a loop of one's own keeps its buffers finite through a step that is not", "[train][device]") {
  const auto seen = agreed(first_loop.run(2, {{"size", 1000}, {"epochs", 1}, {"norm", true}}));
  CHECK(seen["applied"] == 15);
  CHECK(seen["finite"] == true);
}

TEST_CASE("by default every rank takes as many steps, and every sample counts once an epoch",
          "[plan][device]") {
  const auto [size, ranks, steps] = GENERATE(table<int, int, int>({{65, 2, 12}, {10, 4, 6}}));
  const auto seen = agreed(first_loop.run(ranks, {{"size", size}, {"epochs", 6}}));
  CHECK(seen["steps"] == steps);
  CHECK(seen["uses"] == Json{6, 6});
}

struct Indexed : torch::data::Dataset<Indexed> {
  torch::data::Example<> get(std::size_t index) override {
    return {torch::full({}, static_cast<double>(index)), torch::zeros({})};
  }
  std::optional<std::size_t> size() const override { return 65; }
};

TEST_CASE("under LibTorch's loader, a rank with no sample left gets an empty batch", "[data]") {
  const TorchSampler sampler({.size = 65, .layout = {.rank = 1, .world_size = 2}});
  const auto loader =
      torch::data::make_data_loader(Indexed().map(torch::data::transforms::Stack<>()), sampler, 32);
  Indices sizes;
  for (auto& batch : sampler.epoch_of(*loader))
    sizes.push_back(batch.data.size(0) - sampler.last_batch().padding * 100);
  CHECK(sizes == Indices{32, 0});
}

TEST_CASE("no micro-batch is left with a single sample for BatchNorm", "[run]") {
  const auto [batch, micro_batch, last] =
      GENERATE(table<int, int, Indices>({{32, 8, {5, 4}}, {25, 8, {8, 8, 8}}, {32, 2, {2, 2, 2, 3}}}));
  Run run(Group::single(), quiet({.batch = batch, .micro_batch = micro_batch, .length = epochs(1)}));
  torch::nn::BatchNorm1d norm(2);
  torch::optim::SGD optimizer(norm->parameters(), 0.1);
  run.attach("norm", norm, optimizer);
  Indices sizes;
  for (auto& step : run.steps(InMemory(torch::randn({649, 2})))) {
    sizes.clear();
    for (auto& rows : step) step.backward_mean(norm(rows).square().mean(), sizes.emplace_back(rows.size(0)));
    CHECK(step.update().applied());
  }
  CHECK(sizes == last);
}

Indices sizes_in_an_epoch(auto&& loader) {
  Indices sizes;
  for (auto& step : loader) {
    for (auto& batch : step) sizes.push_back(batch.size(0));
  }
  return sizes;
}

TEST_CASE("a Loader cuts for BatchNorm as a run does, and only then", "[data]") {
  const auto rows = numbers(9);
  const auto sizes = [&] { return sizes_in_an_epoch(Loader(rows, {.batch = 32, .micro_batch = 8})); };
  CHECK(sizes() == Indices{8, 1});
  torch::nn::BatchNorm1d norm(2);
  const DataParallel parallel(Group::single(), norm);
  CHECK(sizes() == Indices{5, 4});
}

TEST_CASE("a Loader's cut follows the model that is being trained, whatever the loader did before",
          "[data]") {
  const auto rows = numbers(9);
  Loader loader(rows, {.batch = 32, .micro_batch = 8});
  CHECK(sizes_in_an_epoch(loader) == Indices{8, 1});
  {
    torch::nn::BatchNorm1d norm(2);
    const DataParallel parallel(Group::single(), norm);
    CHECK(sizes_in_an_epoch(loader) == Indices{5, 4});
  }
  CHECK(sizes_in_an_epoch(loader) == Indices{8, 1});
  CHECK(loader.state().progress.epoch == 3);
}

const RankProgram unstated("states no layout", [](Group& /*group*/, const Json& /*arguments*/) {
  auto rows = numbers(4);
  const DistributedSampler alone({.size = 4, .layout = Layout()});
  const Loader whole(rows, {}, Group::single());
  return Json{error_of<OptionError>([] { DistributedSampler({.size = 4}); }),
              error_of<OptionError>([&] { Loader(rows, {}); }),
              error_of<OptionError>([] { IterableDatasetShard(std::vector{1, 2}, {}); })};
});

TEST_CASE("in a job of several ranks, a sampler, shard or loader must be told whose it is", "[data]") {
  for (const std::string error : agreed(unstated.run(2)))
    CHECK_THAT(error, Says({"2 ranks", "the same samples"}));
  for (const std::string error : agreed(unstated.run(1))) CHECK(error == "no error");
}

struct Ragged {
  Indices lengths;

  std::int64_t size() const { return std::ssize(lengths); }
  at::Tensor get(std::int64_t index, at::Generator& generator) const {
    return torch::stack({torch::full({}, index), torch::randint(1 << 20, {}, generator, at::kLong)});
  }
};

Ragged ragged() {
  std::mt19937 engine(1);
  Ragged dataset{Indices(6421)};
  for (auto& length : dataset.lengths) length = 1 + static_cast<std::int64_t>(engine() % 512);
  return dataset;
}

TEST_CASE("with lengths, a step keeps its samples and their generators, and has little padding", "[data]") {
  auto dataset = ragged();
  const auto epoch_with = [&](const SampleLengths& lengths) {
    std::vector<std::set<std::vector<double>>> steps;
    double padded = 0;
    for (auto& step : Loader(dataset, {.batch = 64, .micro_batch = 8, .loader = {.lengths = lengths}})) {
      auto& samples = steps.emplace_back();
      for (auto& batch : step) {
        for (const auto& row : batch.unbind()) samples.insert(values_of(row));
        padded += torch::tensor(dataset.lengths).index_select(0, batch.select(1, 0)).max().item<double>() *
                  static_cast<double>(batch.size(0));
      }
    }
    return std::pair(steps,
                     1 - std::accumulate(dataset.lengths.begin(), dataset.lengths.end(), 0.0) / padded);
  };
  const auto plain = epoch_with({}), sorted = epoch_with(dataset.lengths);
  CHECK((sorted.first == plain.first));
  CHECK(plain.second > 0.4);
  CHECK(sorted.second <= 0.15);
  CHECK_THROWS_MATCHES(epoch_with(Indices(3)), OptionError, Says({"3 lengths", "6421 samples"}));
}

TEST_CASE("a sampler sorts as a loader does, and gives its replicas like work", "[plan]") {
  auto dataset = ragged();
  const auto length_of = [&](std::int64_t index) { return dataset.lengths[index]; };
  std::vector<DistributedSampler> samplers;
  samplers.reserve(4);
  for (int rank = 0; rank < 4; ++rank) {
    samplers.emplace_back(SamplerOptions{.size = dataset.size(),
                                         .layout = {.rank = rank, .world_size = 4},
                                         .batch_size = 64,
                                         .sharding = Sharding::split_batches,
                                         .micro_batch = 8,
                                         .lengths = length_of});
  }
  std::array<double, 4> work{};
  for (auto& step : Loader(dataset, {.batch = 64, .micro_batch = 8, .loader = {.lengths = length_of}})) {
    std::vector<at::Tensor> loaded, sampled;
    for (auto& batch : step) loaded.push_back(batch);
    for (std::size_t rank = 0; rank < 4; ++rank) {
      const auto batch = samplers[rank].next_batch().value();
      for (std::size_t item = 0; item < batch.items.size(); ++item) {
        auto generator = seed_worker(0, batch.position(item));
        sampled.push_back(dataset.get(batch.items[item], generator));
        work[rank] += static_cast<double>(length_of(batch.items[item]));
      }
    }
    REQUIRE(torch::cat(loaded).equal(torch::stack(sampled)));
  }
  CHECK(std::ranges::max(work) < 1.05 * std::ranges::min(work));
}

const RankProgram embeds("embeds sparsely", [](Group& group, const Json& arguments) {
  Json weights;
  for (const bool sparse : {true, false}) {
    Run run(group, quiet({.batch = 12,
                          .micro_batch = 3,
                          .length = steps(5),
                          .full_determinism = true,
                          .shard_optimizer = arguments["shard"]}));
    torch::nn::Embedding table(torch::nn::EmbeddingOptions(10, 4).sparse(sparse));
    torch::nn::Sequential model(table, torch::nn::Linear(4, 1));
    model->to(group.device());
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    run.attach("model", model, optimizer, {.max_grad_norm = 0.5});
    for (auto& step : run.steps(InMemory(torch::arange(40) % 7))) {
      for (auto& batch : step) step.backward_mean(model->forward(batch).square().mean(), batch.size(0));
      if (step.number() == 2) step.reduce();
      step.update();
    }
    weights.push_back(values_of(table->weight));
  }
  return weights;
});

TEST_CASE("a sparse embedding learns what a dense one does, with the same bits on any layout",
          "[train][device]") {
  const auto alone = embeds.run(1, {{"shard", false}})[0];
  CHECK(torch::tensor(alone[0].get<std::vector<double>>())
            .allclose(torch::tensor(alone[1].get<std::vector<double>>()), 1e-5, 1e-6));
  CHECK(agreed(embeds.run(3, {{"shard", true}})) == alone);
}

TEST_CASE("a step of a large sparse embedding costs what its rows do", "[train]") {
  Run run(Group::single(), quiet({.micro_batch = 64, .length = steps(20)}));
  torch::nn::Embedding table(torch::nn::EmbeddingOptions(500'000, 32).sparse(true));
  torch::optim::SGD optimizer(table->parameters(), 0.1);
  run.attach("table", table, optimizer);
  auto fastest = std::chrono::steady_clock::duration::max();
  for (auto& step : run.steps()) {
    const auto start = std::chrono::steady_clock::now();
    for (auto& positions : step)
      step.backward_mean(table(torch::randint(500'000, {positions.size})).square().mean(), 64);
    step.update();
    fastest = std::min(fastest, std::chrono::steady_clock::now() - start);
  }
  CHECK(fastest < std::chrono::milliseconds(5));
}

}  // namespace hidden_cut_test
