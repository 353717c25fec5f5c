#include "run/toy.hpp"

namespace run_sampling_test {
using namespace run_test;
using Indices = std::vector<std::int64_t>;

auto two_sources() {
  return Concatenated(std::vector{numbers(20), InMemory(torch::arange(20, 25, torch::kFloat))});
}

RunOptions options_for(const Json& arguments) {
  RunOptions options{.seed = 3,
                     .batch = BatchSchedule::parse("0:2 4:7"),
                     .micro_batch = 2,
                     .length = steps(9),
                     .epoch_end = EpochEnd::drop,
                     .checkpoints = {.directory = arguments.value("directory", "")},
                     .loader = {.workers = 2},
                     .report = {.log = arguments.value("log", "")},
                     .stop = {.after_steps = arguments.value("stop", 9)}};
  options.loader.sampling = Mixture({{"web", 20, 1}, {"code", 5, 1}}, {{18, {1, 3}}});
  if (arguments["weighted"]) options.loader.sampling = SampleWeights(values_of(torch::arange(25)));
  return options;
}

const RankProgram drawing("sampling: drawing", [](Group& group, const Json& arguments) {
  Toy toy(group, options_for(arguments));
  Json seen;
  for (auto& step : toy.run.steps(two_sources())) {
    for (auto& values : step) {
      if (!values.cpu().to(at::kLong).equal(torch::tensor(step.indices())))
        throw std::runtime_error("other samples than the indices");
      step.gather("values", values);
    }
    seen.push_back(values_of(step.totals().rows.at("values")));
    toy.train(step);
  }
  return seen;
});

TEST_CASE("Run, Loader and step_indices have one order for a mixture or weights, on any layout",
          "[data][device]") {
  const bool weighted = GENERATE(false, true);
  const TempDir folder;
  const Json arguments{{"weighted", weighted}, {"directory", folder / "run"}, {"log", folder / "log"}};
  auto stopping = arguments;
  stopping["stop"] = 4;
  auto seen = agreed(drawing.run(3, stopping));
  for (const auto& step : agreed(drawing.run(2, arguments))) seen.push_back(step);

  const auto options = options_for(arguments);
  auto dataset = two_sources();
  Loader loader(dataset, {.seed = options.seed,
                          .batch = options.batch,
                          .epoch_end = options.epoch_end,
                          .loader = options.loader});
  REQUIRE(seen.size() == 9);
  for (std::int64_t done = 0; done < 9;) {
    for (auto& step : loader) {
      if (done == 9) break;
      for (auto& values : step) CHECK(values_of(values) == seen[done].get<std::vector<double>>());
      CHECK(step_indices(dataset, options, done + 1) == seen[done].get<Indices>());
      ++done;
    }
  }
  if (weighted) return;
  const auto log = read_file(folder / "log");
  const auto last = Json::parse(log.substr(log.rfind('{')));
  std::int64_t from_code = 0;
  for (const auto& step : seen)
    from_code += std::ranges::count_if(step.get<Indices>(), [](auto index) { return index >= 20; });
  CHECK((from_code == 35 && last["code/samples"] == 35 && last["code/epochs"] == 7));
}

struct Noisy {
  std::int64_t size() const { return 2; }
  at::Tensor get(std::int64_t index, at::Generator& generator) const {
    return base + index + torch::rand({}, generator);
  }
  int base;
};

TEST_CASE("datasets of items are concatenated too, and what cannot be mixed is refused", "[data]") {
  auto generator = seed_worker(0, 0);
  CHECK(Concatenated(std::vector{Noisy{10}, Noisy{20}}).get(3, generator).item<int>() == 21);
  const Concatenated unlike(std::vector{numbers(2), InMemory(torch::ones({2, 3}))});
  CHECK_THROWS_MATCHES(unlike.get_batch(Indices{0, 2}), OptionError, Says({"[2] and Float [2, 3]"}));
  Toy toy(Group::single(), {.micro_batch = 1, .loader = {.sampling = SampleWeights({1, 1})}});
  CHECK_THROWS_MATCHES(toy.run.steps(), OptionError, Says({"sampling is set"}));
  CHECK_THROWS_MATCHES(toy.run.steps(numbers(3)), OptionError, Says({"for 2 samples"}));
}

}  // namespace run_sampling_test
