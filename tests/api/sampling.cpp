#include <lockstep/lockstep.hpp>

#include "support/files.hpp"

namespace sampling_api {

TEST_CASE("api: a run mixes its data, and looks back", "[api]") {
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
  CHECK((indices.back() == last.back() && indices.back() == mixture.at(39, 0) &&
         options.pass_over[0].contains(2)));
  CHECK((mixture.counts(10)[1] == 2 && mixture.source_of(900) == 1 && mixture.size() == 1000 &&
         !mixture.describe().empty()));
  const lockstep::MixtureSource source = mixture.sources()[0];
  CHECK((source.name == "web" && source.size == 900 && source.weight == 0.8 &&
         lockstep::MixtureStage().from == 0));

  const lockstep::RunComparison comparison = lockstep::diff_runs(options.fingerprints, options.fingerprints);
  CHECK((comparison.equal_steps == 3 && !comparison.difference));
  const lockstep::RunDifference difference{.step = 1, .stage = lockstep::StepStage::gradient, .text = ""};
  CHECK(difference.stage > lockstep::StepStage::forward);

  const std::vector<std::int64_t> labels{0, 0, 1};
  options.loader.sampling = lockstep::SampleWeights::by_class(labels);
  const lockstep::Sampling sampling = lockstep::SampleWeights({0, 0, 1});
  CHECK(*lockstep::DistributedSampler({.size = 3, .sampling = sampling}).begin() == 2);
  CHECK(static_cast<int>(lockstep::Purpose::draw) == 8);
}

}  // namespace sampling_api
