// A checkpoint is the whole run.
#include <deque>
#include <list>
#include <queue>
#include <random>

#include "support/line.hpp"

namespace whole_state_test {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;

/// A part with what simulators hold.
struct World {
  at::Tensor level, wave, replay, grid, row, spread, resized, modes;
  std::vector<double> cells;
  std::deque<double> recent{};
  std::mt19937 engine{};
  std::normal_distribution<double> noise{};
  at::Generator generator{};

  World(const at::Tensor& common, std::int64_t index)
      : level(common),
        wave(torch::rand({64, 64})),
        replay(torch::zeros({2, 3})),
        spread(torch::ones({1}).expand({5})),
        resized(torch::zeros({1})),
        modes(torch::ones({2}, torch::kComplexDouble)),
        cells(300, 1),
        engine(index),
        generator(seed_worker(1, index)) {}

  at::Tensor advance(std::int64_t index) {
    level = level * 0.5 + index;
    wave = torch::fft::irfft(torch::fft::rfft(wave, {}, 0) * 0.9, {}, 0);
    replay = torch::cat({replay, torch::rand({1, 3}, generator)});
    if (!grid.defined()) row = (grid = torch::zeros({3, 4}))[1];
    row += 1;
    spread = replay.size(0) % 2 == 0 ? spread.mean().expand({5}) : spread + torch::arange(5);
    resized.resize_({resized.numel() + 1})[-1] = 1;
    modes *= c10::complex<double>(0.6, 0.8);
    cells.push_back(noise(engine));
    recent.push_back(cells.back());
    if (recent.size() > 2) recent.pop_front();
    return level.sum() + wave.mean() + replay.mean() + grid.sum() + spread.sum() + resized.sum() +
           torch::real(modes).sum().item<double>() + cells[300] + recent.front();
  }

  void fields(auto&& field) {
    field("level", level);
    field("wave", wave);
    field("replay", replay);
    field("grid", grid);
    field("row", row);
    field("spread", spread);
    field("resized", resized);
    field("modes", modes);
    field("cells", cells);
    field("recent", recent);
    field("engine", engine);
    field("noise", noise);
    field("generator", generator);
  }
};

const RankProgram simulates("simulates", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.micro_batch = 1,
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments["directory"]},
                        .stop = {.after_steps = arguments["stop"].get<int>()}}));
  OneWeight model(group.device());
  torch::optim::SGD optimizer(model.parameters(), 1e-3);
  run.attach("model", model, optimizer);
  const auto common = torch::ones({4});
  const auto worlds = run.add_parts("worlds", 4, [&](std::int64_t index) { return World(common, index); });
  for (auto& step : run.steps(worlds)) {
    for (auto& world : step)
      step.backward_mean(
          model.weight * (world.advance(step.micro_batch_index()) + common.sum()).to(group.device()), 1);
    step.update();
  }
  return Json{weights_digest(model), values_of(common), worlds.begin()->wave.strides().vec()};
});

TEST_CASE("parts with shared, strided and growing tensors and with random engines resume to the same bits",
          "[run][device]") {
  const TempDir folder;
  const auto until = [&](int ranks, const char* name, int stop) {
    return agreed(simulates.run(ranks, {{"directory", folder / name}, {"stop", stop}}));
  };
  until(1, "broken", 3);
  until(3, "broken", 4);
  const auto resumed = until(1, "broken", 7);
  CHECK(resumed == until(1, "unbroken", 7));
  CHECK(resumed[2] == Json{1, 64});
  for (const auto* file : {"manifest.json", "tensors.safetensors"})
    CHECK((read_file(folder / "broken/step-0000000007" / file) ==
           read_file(folder / "unbroken/step-0000000007" / file)));
}

/// Saves `first`, after `change`, and restores it into `second`.
template <class T>
void carry(T& first, const std::function<void()>& change, T& second) {
  const TempDir folder;
  {
    Checkpointer checkpoints(Group::single(), {.directory = folder.path()});
    checkpoints.add("object", first);
    change();
    checkpoints.save(1);
  }
  CHECK(fs::file_size(folder / "step-0000000001/manifest.json") < 20'000);
  Checkpointer checkpoints(Group::single(), {.directory = folder.path()});
  checkpoints.add("object", second);
  checkpoints.resume();
}

using Tensors = std::vector<at::Tensor>;

TEST_CASE("buffers that were swapped come back in the program's own memory", "[checkpoint]") {
  std::array<float, 2> memory{1, 2}, fresh{};
  Tensors first{torch::from_blob(&memory[0], {1}), torch::from_blob(&memory[1], {1})};
  Tensors second{torch::from_blob(&fresh[0], {1}), torch::from_blob(&fresh[1], {1})};
  carry(first, [&] { std::swap(first[0], first[1]); }, second);
  CHECK(fresh == memory);
  CHECK(second[0].data_ptr() == &fresh[1]);
}

struct Borrowing {
  std::vector<float> values = std::vector<float>(3);

  void fields(auto&& field) {
    auto view = torch::from_blob(values.data(), {3});
    field("values", view);
  }
};

TEST_CASE("a view that fields() makes of other memory is restored into that", "[checkpoint]") {
  Borrowing first, second;
  carry(first, [&] { first.values = {1, 2, 3}; }, second);
  CHECK(second.values == first.values);
}

TEST_CASE("a tensor that grew comes back, but one that the program now makes otherwise is refused",
          "[checkpoint]") {
  Tensors first{torch::zeros({2})}, same{torch::zeros({2})}, other{torch::zeros({3})};
  const auto grow = [&] { first[0] = torch::ones({5}).requires_grad_(); };
  carry(first, grow, same);
  CHECK(same[0].equal(torch::ones({5})));
  CHECK(same[0].requires_grad());
  first[0] = torch::zeros({2});
  CHECK_THROWS_MATCHES(carry(first, grow, other), OptionError,
                       Says({"F32 [2] in the checkpoint and F32 [3] here"}));
}

TEST_CASE("a module's buffer that grew comes back", "[checkpoint]") {
  torch::nn::Module first, second;
  const auto grown = first.register_buffer("queue", torch::zeros({1})),
             restored = second.register_buffer("queue", torch::zeros({1}));
  carry(first, [&] { grown.set_data(torch::ones({4})); }, second);
  CHECK(restored.equal(grown));
}

struct Particle {
  std::array<double, 3> place{};
  std::complex<float> phase{};

  void fields(auto&& field) {
    field("place", place);
    field("phase", phase);
  }
  bool operator==(const Particle&) const = default;
};

TEST_CASE("the standard's containers come back whole, and large ones stay out of the manifest",
          "[checkpoint]") {
  using All = std::tuple<std::vector<double>, std::deque<std::uint16_t>, std::vector<Particle>,
                         std::list<std::string>, std::set<int>, std::map<std::pair<int, int>, double>,
                         std::queue<int>, std::mt19937_64>;
  All first{}, second{};
  const auto fill = [&] {
    auto& [numbers, counts, particles, names, set, map, queue, engine] = first;
    numbers.resize(12 << 18, 1.0 / 3);
    counts.resize(1000, 65535);
    particles.resize(2000, {{0.1, 0.2, 0.3}, {1, 2}});
    names = {"a", "b"};
    set = {3, 1};
    map[{1, 2}] = 0.5;
    queue.push(7);
    engine.discard(5);
  };
  carry(first, fill, second);
  CHECK((first == second));
}

/// A solver that moves before it asks for a step.
double drive(const fs::path& directory, std::int64_t stop, bool ends_steps) {
  Run run(Group::single(),
          quiet({.micro_batch = 1, .checkpoints = {.directory = directory}, .stop = {.after_steps = stop}}));
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  double level = 1;
  run.add("level", level);
  auto steps = run.steps();
  while (true) {
    level *= 0.5;
    auto* step = steps.next();
    if (step == nullptr) break;
    for ([[maybe_unused]] auto& batch : *step) step->backward_mean(model.weight * level, 1);
    step->update();
    if (ends_steps && !steps.end_step()) break;
  }
  return model.weight.item<double>();
}

TEST_CASE("a host that moves its state before next() must end its steps, if they are saved", "[run]") {
  const TempDir folder;
  CHECK_THROWS_MATCHES(drive(folder.path(), 1, false), UsageError, Says({"call end_step()"}));
  CHECK(saved_steps(folder.path()).empty());
  drive(folder.path(), 2, true);
  CHECK(drive(folder.path(), 5, true) == drive({}, 5, false));
}

TEST_CASE("optimizers that are added without their model bring its weights", "[checkpoint]") {
  const TempDir folder;
  for (const double start : {1.0, 0.5}) {
    OneWeight model(torch::kCPU);
    torch::optim::SGD optimizer(model.parameters(), 0.1);
    Checkpointer checkpoints(Group::single(), {.directory = folder.path()});
    checkpoints.add("training", model, optimizer);
    const auto done = checkpoints.resume().value_or(0);
    CHECK(model.weight.item<double>() == near(start));
    (model.weight * 1).backward();
    for (int step = 0; step < 5; ++step) optimizer.step();
    checkpoints.save(done + 5);
  }
}

const RankProgram collects("collects on each rank", [](Group& group, const Json& arguments) {
  LineProgram line(arguments["directory"].get<std::string>());
  line.options.checkpoints.allow_changes = arguments.value("allow", std::vector<std::string>());
  std::vector<int> seen;
  auto rows = torch::zeros({1});
  line.before_loop = [&](Run& run, OneWeight&) {
    run.add("seen", seen);
    run.add("rows", rows);
  };
  line.after_update = [&](Run&, OneWeight&, std::int64_t) {
    seen.insert(seen.end(), 4 + 4 * group.rank(), group.rank());
    rows = torch::cat({rows, torch::full({1}, group.rank())});
    return false;
  };
  const auto error = error_of<OptionError>([&] { line.train(arguments["stop"].get<int>(), group); });
  return Json{error, group.all_reduce(std::ssize(seen)), group.all_reduce(rows.sum().item<double>())};
});

TEST_CASE("an object that differs between ranks comes back to each, and refuses another number of them",
          "[run]") {
  const TempDir folder;
  collects.run(2, {{"directory", folder.path()}, {"stop", 5}});
  CHECK_THAT(collects.run(1, {{"directory", folder.path()}, {"stop", 10}})[0][0].get<std::string>(),
             Says({"'seen' differed between the 2 ranks", "--allow-change rows --allow-change seen"}));
  CHECK(agreed(collects.run(2, {{"directory", folder.path()}, {"stop", 10}})) == Json{"no error", 120, 10});
  CHECK(collects.run(
            1, {{"directory", folder.path()}, {"stop", 10}, {"allow", Json::array({"rows", "seen"})}})[0] ==
        Json{"no error", 40, 0});
}

TEST_CASE("a holder that is given another module is refused in that step", "[run]") {
  const TempDir folder;
  LineProgram line(folder.path());
  line.options.checkpoints.every = steps(1);
  torch::nn::Linear target(1, 1);
  line.before_loop = [&](Run& run, OneWeight&) { run.add("target", target); };
  line.after_update = [&](Run&, OneWeight&, std::int64_t step) {
    if (step == 3) target = torch::nn::Linear(1, 1);
    return false;
  };
  CHECK_THROWS_MATCHES(line.train(), UsageError,
                       Says({"'target' was given another module", "average_weights"}));
  CHECK(saved_steps(folder.path()).back() == 2);
}

TEST_CASE("a module's option that was set once comes back, or the resume is refused before it trains",
          "[run]") {
  enum class Sets { dropout_once, slope_once, slope_always };
  const auto sets = GENERATE(Sets::dropout_once, Sets::slope_once, Sets::slope_always);
  const auto train = [&](const fs::path& directory, std::int64_t stop) {
    Run run(
        Group::single(),
        quiet({.micro_batch = 1, .checkpoints = {.directory = directory}, .stop = {.after_steps = stop}}));
    torch::nn::Dropout dropout(0.1);
    torch::nn::LeakyReLU activation;
    torch::nn::Sequential model(torch::nn::Linear(8, 8), dropout, activation);
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    run.attach("model", model, optimizer);
    for (auto& step : run.steps()) {
      if (step.number() == 3 && sets == Sets::dropout_once) dropout->options.p(0.5);
      if (step.number() == 3 ? sets != Sets::dropout_once : step.number() > 3 && sets == Sets::slope_always)
        activation->options.negative_slope(0.5);
      for ([[maybe_unused]] auto& batch : step)
        step.backward_mean(model->forward(torch::randn({4, 8})).mean(), 4);
      step.update();
    }
    return weights_digest(model);
  };
  const TempDir folder;
  train(folder.path(), 5);
  if (sets == Sets::slope_once) {
    CHECK_THROWS_MATCHES(train(folder.path(), 8), OptionError,
                         Says({"model.2", "negative_slope=0.5", "set it again"}));
    CHECK(saved_steps(folder.path()).back() == 5);
  } else {
    train(folder.path(), 6);
    CHECK(train(folder.path(), 8) == train({}, 8));
  }
}

/// Three runs share an optimizer: sharded with a layer frozen, sharded with none, and not sharded.
const RankProgram reshards("reshards", [](Group& group, const Json& /*arguments*/) {
  Json digests;
  for (const bool adagrad : {false, true}) {
    set_seed(1);
    torch::nn::Linear first(16, 16);
    torch::nn::Sequential model(first, torch::nn::Linear(16, 8), torch::nn::Linear(8, 4));
    model->to(group.device());
    std::unique_ptr<torch::optim::Optimizer> optimizer =
        std::make_unique<torch::optim::Adam>(model->parameters(), 0.01);
    if (adagrad) optimizer = std::make_unique<torch::optim::Adagrad>(model->parameters(), 0.01);
    for (int stage = 0; stage < 3; ++stage) {
      for (auto& parameter : first->parameters()) parameter.set_requires_grad(stage > 0);
      Run run(group, quiet({.batch = 3,
                            .micro_batch = 1,
                            .length = steps(2),
                            .full_determinism = true,
                            .shard_optimizer = stage < 2}));
      run.attach("model", model, *optimizer);
      for (auto& step : run.steps()) {
        for ([[maybe_unused]] auto& batch : step)
          step.backward_mean(model->forward(torch::randn({2, 16}).to(group.device())).square().mean(), 2);
        step.update();
      }
    }
    digests.push_back(weights_digest(model));
  }
  return digests;
});

TEST_CASE("an optimizer that one run has sharded keeps its state in the next", "[train][device]") {
  CHECK(agreed(reshards.run(3)) == reshards.run(1)[0]);
}

TEST_CASE("DataParallel refuses to give its state where master weights would be lost", "[train]") {
  const TempDir folder;
  OneWeight model(torch::kCPU);
  model.to(at::kBFloat16);
  torch::optim::SGD optimizer(model.parameters(), 0.1);
  DataParallel parallel(Group::single(), model, optimizer, {.master_weights = true});
  parallel.backward_mean(model.weight * 1, 1);
  parallel.update();
  CHECK_THROWS_MATCHES(parallel.state(), UsageError, Says({"master_weights", "Checkpointer"}));
  Checkpointer checkpoints(Group::single(), {.directory = folder.path()});
  checkpoints.add("optimizer", model, optimizer);
  CHECK_NOTHROW(parallel.state());
}

const RankProgram draws("draws in a loop of its own", [](Group& group, const Json& arguments) {
  set_seed(arguments["apart"] ? group.rank() : 0);
  Checkpointer checkpoints(group, {.directory = arguments["directory"]});
  Json drawn;
  auto step = checkpoints.resume().value_or(0);
  for (; step < arguments["stop"].get<int>(); ++step)
    drawn = values_of(torch::randint(1000, {3}, group.device()));
  checkpoints.save(step);
  return drawn;
});

TEST_CASE("the default generators go on after a resume, and stay apart on ranks that had them apart",
          "[checkpoint][device]") {
  const TempDir folder;
  const bool apart = GENERATE(false, true);
  const auto until = [&](int ranks, const fs::path& directory, int stop) {
    return draws.run(ranks, {{"directory", directory}, {"stop", stop}, {"apart", apart}});
  };
  until(2, folder.path(), 1);
  const auto resumed = until(3, folder.path(), 2);
  CHECK(std::vector(resumed.begin(), resumed.begin() + 2) == until(2, {}, 2));
  CHECK(std::ranges::count(resumed, resumed[2]) == (apart ? 1 : 3));
}

}  // namespace whole_state_test
