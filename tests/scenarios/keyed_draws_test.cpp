// Whenever the user's code runs, the default generators are keyed by the work.
#include <barrier>
#include <future>
#include <random>

#include "support/line.hpp"

namespace keyed_draws_test {
using namespace lockstep;
using namespace support;
using Numbers = std::vector<double>;

struct Noise {
  std::int64_t size() const { return 60; }
  /// Only some samples draw, so no look at the first would tell.
  at::Tensor get(std::int64_t index) const {
    return index < 8 ? torch::full({}, static_cast<double>(index + 10)) : torch::randn({});
  }
};

struct NoiseStream {
  int left = 60;
  void reset() { left = 60; }
  std::optional<at::Tensor> next() { return left-- > 0 ? std::optional(torch::randn({})) : std::nullopt; }
};

struct EngineNoise {
  std::int64_t size() const { return 60; }
  double get(std::int64_t /*index*/) const {
    auto engine = keyed_engine();
    return std::normal_distribution()(engine);
  }
};

struct Zeros : torch::data::Dataset<Zeros> {
  torch::data::Example<> get(std::size_t /*index*/) override { return {torch::zeros({}), torch::zeros({})}; }
  std::optional<std::size_t> size() const override { return 60; }
};

/// The samples that all ranks saw, with a number from the loop's own generator for each micro-batch.
template <class Source>
Numbers seen_from(Source source, const Group& group, const Json& arguments) {
  RunOptions options{.batch = 12,
                     .micro_batch = 3,
                     .length = epochs(1),
                     .loader = {.workers = arguments["workers"], .shuffle = false}};
  Run run(group, quiet(options));
  OneWeight model(group.device());
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  Numbers seen;
  for (auto& step : run.steps(source)) {
    for (auto& batch : step) {
      if constexpr (requires { batch.target; }) {
        step.gather("seen", batch.data);
      } else {
        step.gather("seen", batch.to(at::kFloat));
      }
      step.gather("seen", torch::randn({1}, group.device()));
      step.backward_mean(model.weight * 1, 1);
    }
    std::ranges::copy(values_of(step.totals().rows.at("seen")), std::back_inserter(seen));
    step.update();
  }
  return seen;
}

const RankProgram loads_noise("loads noise", [](Group& group, const Json& arguments) {
  namespace transforms = torch::data::transforms;
  const auto add_noise = [](const at::Tensor& data) { return data + torch::randn({}); };
  return Json{seen_from(Noise(), group, arguments), seen_from(NoiseStream(), group, arguments),
              seen_from(EngineNoise(), group, arguments),
              seen_from(Zeros().map(transforms::TensorLambda<>(add_noise)).map(transforms::Stack<>()), group,
                        arguments)};
});

TEST_CASE("what a dataset, a transform or a stream draws belongs to the sample, on any ranks and workers",
          "[data][device]") {
  const auto alone = loads_noise.run(1, {{"workers", 0}})[0];
  for (const Numbers seen : alone) CHECK(std::set(seen.begin(), seen.end()).size() == 60 + 20);
  CHECK(agreed(loads_noise.run(2, {{"workers", 0}})) == alone);
  CHECK(agreed(loads_noise.run(2, {{"workers", 2}})) == alone);
}

struct SeedsItself {
  std::int64_t size() const { return 60; }
  at::Tensor get(std::int64_t index) const {
    torch::manual_seed(index / 2);
    return torch::randn({});
  }
};

TEST_CASE("a dataset that seeds the default generator gets the numbers of that seed", "[data]") {
  const auto seen = seen_from(SeedsItself(), Group::single(), {{"workers", 2}});
  CHECK(seen == seen_from(SeedsItself(), Group::single(), {{"workers", 0}}));
  for (const int index : {0, 1, 2, 59})
    CHECK(seen[index + index / 3] == SeedsItself().get(index).item<double>());
}

TEST_CASE("loading leaves the loop's generator as it was", "[data]") {
  set_seed(1);
  const auto before = generator_state();
  Noise dataset;
  for (auto& step : Loader(dataset, {.micro_batch = 7})) {
    CHECK(step.size() <= 7);
    for (auto& batch : step) CHECK(batch.size(0) == step.size());
  }
  CHECK((generator_state() == before));
}

TEST_CASE("a keyed engine follows its generator", "[random]") {
  CHECK(keyed_engine(seed_worker(1, 2)) == keyed_engine(seed_worker(1, 2)));
  CHECK(keyed_engine<std::mt19937>(seed_worker(1, 2)) != keyed_engine<std::mt19937>(seed_worker(1, 3)));
}

const RankProgram drops_out("drops out in a loop of its own", [](Group& group, const Json& arguments) {
  set_seed(42);
  torch::nn::Linear model(64, 64);
  model->to(group.device());
  DataParallel parallel(group, model, {.full_determinism = arguments["exact"]});
  int equal_masks = 0;
  for (int step = 0; step < 48; ++step) {
    at::Tensor output;
    const auto micro_batch = [&] {
      output = torch::dropout(model(torch::ones({1, 64}, group.device())), 0.5, true);
      parallel.backward_sum(output.sum(), 1);
    };
    if (arguments["exact"]) {
      for ([[maybe_unused]] const auto index : parallel.begin_step(step, 2)) micro_batch();
    } else {
      micro_batch();
    }
    parallel.reduce();
    const auto masks = group.all_gather((output == 0).to(at::kFloat));
    equal_masks += masks[0].equal(masks[-1]) ? 1 : 0;
  }
  return Json{equal_masks, values_of(model->bias.grad())};
});

TEST_CASE("with no seed in its options, DataParallel gives each rank or micro-batch its own dropout",
          "[train][device]") {
  CHECK(agreed(drops_out.run(2, {{"exact", false}}))[0] == 0);
  const auto exact = agreed(drops_out.run(2, {{"exact", true}}));
  CHECK(exact[0] == 0);
  CHECK(exact[1] == drops_out.run(1, {{"exact", true}})[0][1]);
}

const MainProgram splits("splits before the run", [](int argc, char** argv, const Json& arguments) {
  auto order = arguments["before_launch"] ? torch::randperm(1000) : at::Tensor();
  return launch(argc, argv, {.nproc = 2, .device = DeviceChoice::cpu}, [&](Group& group) {
    if (!order.defined()) order = torch::randperm(1000);
    const Run run(group, {.micro_batch = 1});
    const auto all = group.all_gather(order.unsqueeze(0));
    group.print("alike: {}, {}", all[0].equal(all[1]), values_of(order.slice(0, 0, 5)));
  });
});

TEST_CASE("a split that is drawn before the run is the same on all ranks and at each start, or is refused",
          "[run]") {
  const auto output = run_ok(splits.command({{"before_launch", false}}));
  CHECK_THAT(output, Says({"alike: true"}) && !Says({"warning"}));
  // The Gloo of LibTorch 2.10 prints lines before it, in any order.
  const auto split = output.substr(output.find("alike"));
  CHECK_THAT(run_ok(splits.command({{"before_launch", false}})), Says({split}));
  const auto refused = run(splits.command({{"before_launch", true}}));
  CHECK(refused.status == 1);
  CHECK_THAT(refused.output, Says({"drawn before any seed", "set_seed"}));
}

const RankProgram diffuses("diffuses", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.micro_batch = 1,
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments["directory"]},
                        .stop = {.after_steps = arguments["stop"].get<int>()}}));
  OneWeight model(group.device());
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  const auto parts = run.add_parts("levels", 3, [](std::int64_t) { return 0.0; });
  auto steps = run.steps(parts);
  // A loop that only reads, on one rank, at each start.
  if (group.is_main()) run.print("{}", std::accumulate(parts.begin(), parts.end(), 0.0));
  do {
    for (int tick = 0; tick < 2; ++tick) {
      const auto forcing = torch::randn({}).item<double>();
      for (auto& level : parts) level += forcing + torch::randn({}, group.device()).item<double>();
    }
    auto* step = steps.next();
    for (auto& level : *step) step->backward_mean(model.weight * level, 1);
    step->update();
  } while (steps.end_step());
  return Json(model.weight.item<double>());
});

TEST_CASE("noise in a host's own loop over its parts is the same on any layout and after a resume",
          "[run][device]") {
  const TempDir folder;
  diffuses.run(2, {{"directory", folder.path()}, {"stop", 3}});
  CHECK(agreed(diffuses.run(3, {{"directory", folder.path()}, {"stop", 6}})) ==
        diffuses.run(1, {{"directory", ""}, {"stop", 6}})[0]);
}

struct Augmented {
  const double* strength;
  std::int64_t epoch = -1;

  std::int64_t size() const { return 10; }
  void set_epoch(std::int64_t told) { epoch = told; }
  double get(std::int64_t /*index*/) const { return *strength + 100 * static_cast<double>(epoch); }
};

TEST_CASE("a dataset is told its epoch, and nothing is read ahead into the next", "[run][data]") {
  const auto train = [](int workers, const std::filesystem::path& directory, std::int64_t stop) {
    Run run(Group::single(), quiet({.micro_batch = 4,
                                    .checkpoints = {.directory = directory},
                                    .loader = {.workers = workers},
                                    .stop = {.after_steps = stop}}));
    OneWeight model(torch::kCPU);
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    run.attach("model", model, optimizer);
    double strength = 1;
    Numbers seen;
    run.add("strength", strength);
    run.add("seen", seen);
    auto [training, validation] = hold_out(Concatenated(std::vector{Augmented{&strength}}), 2);
    for (auto& step : run.steps(training)) {
      for (auto& batch : step) {
        seen.push_back(batch.mean().item<double>());
        step.backward_mean(model.weight * 1, 1);
      }
      step.update();
      std::this_thread::sleep_for(std::chrono::milliseconds(5));
      if (step.ends_epoch()) ++strength;
      auto evaluation = run.evaluate(validation);
      for (auto& batch : evaluation) evaluation.add_sum("count", batch.size(0));
      evaluation.finish();
    }
    return seen;
  };
  const TempDir folder;
  const int workers = GENERATE(0, 1, 2);
  train(workers, folder.path(), GENERATE(2, 3));
  CHECK(train(workers, folder.path(), 6) == Numbers{1, 1, 102, 102, 203, 203});
}

TEST_CASE("two threads cannot train at once, nor be ranks of one job", "[run]") {
  LineProgram first({}), second({});
  first.after_update = [&](Run&, OneWeight&, std::int64_t) {
    CHECK_THROWS_MATCHES(std::async(std::launch::async, [&] { second.train(); }).get(), UsageError,
                         Says({"another thread"}));
    return true;
  };
  first.train();
  CHECK(std::async(std::launch::async, [&] { return second.train(); }).get() == near(0));

  std::barrier both(2);
  std::vector<char> shared;
  const auto join = [&](int rank) {
    const auto broadcast = [&](auto bytes, int root) {
      if (rank == root) shared.assign(bytes.begin(), bytes.end());
      both.arrive_and_wait();
      std::ranges::copy(shared, bytes.begin());
      both.arrive_and_wait();
    };
    return error_of<UsageError>(
        [&] { (void)connect(rank, 2, broadcast, {.device = DeviceChoice::cpu, .exit_on_failure = false}); });
  };
  auto other = std::async(std::launch::async, join, 1);
  CHECK_THAT(join(0), Says({"threads of one process"}));
  CHECK_THAT(other.get(), Says({"threads of one process"}));
}

TEST_CASE("recompute refuses a function that draws from a generator of its own", "[train]") {
  torch::nn::Linear block(32, 32);
  const auto generator = seed_worker(1, 0);
  const auto noisy = [&](const at::Tensor& x) { return block(x) * torch::rand({4, 32}, generator); };
  const auto loss = recompute(block, noisy, torch::ones({4, 32})).sum();
  CHECK_THROWS_MATCHES(loss.backward(), UsageError, Says({"another output", "default generators"}));
}

}  // namespace keyed_draws_test
