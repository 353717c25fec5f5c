#include <lockstep/lockstep.hpp>

#include "support/files.hpp"
#include "support/toy.hpp"

namespace mixtures_test {
using namespace lockstep;
using namespace support;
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
  CHECK(from_code == 35);
  CHECK(last["code/samples"] == 35);
  CHECK(last["code/epochs"] == 7);
}

TEST_CASE("a run mixes its data, and looks back", "[run]") {
  const support::TempDir folder;
  const lockstep::InMemory web(torch::zeros({900, 1})), code(torch::ones({100, 1}));
  lockstep::RunOptions options{.batch = 10,
                               .micro_batch = 5,
                               .length = lockstep::steps(4),
                               .checkpoints = {.resume_from = ""},
                               .report = {.progress = false},
                               .pass_over = {lockstep::StepRange{.first = 2, .last = 2}},
                               .fingerprints = folder / "run.jsonl"};

  lockstep::Concatenated dataset(std::vector{web, code});
  const lockstep::Mixture mixture({{"web", web.size(), 0.8}, {"code", code.size(), 0.2}},
                                  {{.from = 50'000, .weights = {0.5, 0.5}}});
  options.loader.sampling = mixture;

  lockstep::Run run(lockstep::Group::single(), options);
  torch::nn::Linear model(1, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);
  std::vector<std::int64_t> last;
  for (auto& step : run.steps(dataset)) {
    for (auto& x : step) {
      last = step.indices();
      step.backward_mean(model(x).square().mean(), 5);
    }
    step.update();
  }
  const std::vector<std::int64_t> indices = lockstep::step_indices(dataset, options, 4);
  CHECK(indices.back() == last.back());
  CHECK(indices.back() == mixture.at(39, 0));
  CHECK(options.pass_over[0].contains(2));
  CHECK(mixture.counts(10)[1] == 2);
  CHECK(mixture.source_of(900) == 1);
  CHECK(mixture.size() == 1000);
  CHECK(!mixture.describe().empty());
  const lockstep::MixtureSource source = mixture.sources()[0];
  CHECK(source.name == "web");
  CHECK(source.size == 900);
  CHECK(source.weight == 0.8);
  CHECK(lockstep::MixtureStage().from == 0);

  const lockstep::RunComparison comparison = lockstep::diff_runs(options.fingerprints, options.fingerprints);
  CHECK(comparison.equal_steps == 3);
  CHECK(!comparison.difference);
  const lockstep::RunDifference difference{.step = 1, .stage = lockstep::StepStage::gradient, .text = ""};
  CHECK(difference.stage > lockstep::StepStage::forward);

  const std::vector<std::int64_t> labels{0, 0, 1};
  options.loader.sampling = lockstep::SampleWeights::by_class(labels);
  const lockstep::Sampling sampling = lockstep::SampleWeights({0, 0, 1});
  CHECK(*lockstep::DistributedSampler({.size = 3, .sampling = sampling}).begin() == 2);
}

}  // namespace mixtures_test
