#include <random>

#include "support/toy.hpp"

namespace looking_back_test {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;

/// Step n has the samples from 6 (n - 1) on, in three micro-batches. "plant" names a cause of divergence in
/// step 4.
const RankProgram training("looking back", [](Group& group, const Json& arguments) {
  const auto plant = arguments.value("plant", "");
  Run run(group, quiet({.seed = arguments.value("seed", 0U),
                        .batch = 6,
                        .micro_batch = 2,
                        .length = steps(6),
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments.value("directory", ""),
                                        .every = arguments.contains("directory") ? std::optional(steps(1))
                                                                                 : std::nullopt,
                                        .keep = 9,
                                        .resume_from = arguments.value("from", "")},
                        .loader = {.shuffle = false},
                        .stop = {.after_steps = arguments.value("stop", 6)},
                        .shard_optimizer = group.size() == 4,
                        .fingerprints = arguments["file"].get<std::string>()}));
  auto values = torch::arange(36.).unsqueeze(1).sin();
  if (plant == "sample") values[21] += 1e-3;
  if (plant == "nan") values[21] = NAN;
  torch::nn::Sequential model(torch::nn::Linear(1, 8), torch::nn::Dropout(0.2), torch::nn::Linear(8, 1));
  model->to(group.device());
  const auto weight = model->parameters()[0];
  torch::optim::Adam optimizer(model->parameters(), 0.01);
  const auto trainee = run.attach("net", model, optimizer);
  for (auto& step : run.steps(InMemory(values))) {
    const auto now = [&](const char* cause) { return plant == cause && step.number() == 4; };
    if (now("rate")) trainee.scheduler().set_peaks({0.02});
    for (auto& x : step) {
      auto loss = model->forward(x).square().mean();
      if (now("draw") && step.micro_batch_index() == 1) loss = loss * (2 + std::random_device()() % 1000);
      if (now("rank")) loss = loss * (1 + group.rank());
      if (now("backward")) loss = loss + (weight - weight.detach()).sum();
      step.backward_mean(loss, 2);
    }
    step.update();
    if (now("bit")) weight.detach().view(at::kInt)[3].bitwise_xor_(1);
  }
  return Json(weights_digest(model));
});

TEST_CASE("diff_runs locates each cause of divergence", "[run][extra]") {
  const TempDir folder;
  training.run(1, {{"file", folder / "clean"}});
  const std::vector<std::tuple<std::string, int, StepStage, std::string>> causes{
      {"sample", 1, StepStage::data, "the values in micro-batch 1 (samples 20, 21)"},
      {"draw", 1, StepStage::forward, "the loss of micro-batch 1 (samples 20, 21)"},
      {"rank", 2, StepStage::forward, "the loss of micro-batch 1"},
      {"backward", 1, StepStage::gradient, "a gradient of net differs: 0.weight"},
      {"rate", 1, StepStage::update, "its rate is 0.01 and 0.02"},
      {"bit", 2, StepStage::update, "code after it, differs: net.0.weight"}};
  for (const auto& [plant, ranks, stage, text] : causes) {
    CAPTURE(plant);
    training.run(ranks, {{"file", folder / plant}, {"plant", plant}});
    const auto [equal_steps, difference] = diff_runs(folder / "clean", folder / plant);
    REQUIRE(difference);
    CHECK(equal_steps == 3);
    CHECK(difference->step == 4);
    CHECK(difference->stage == stage);
    CHECK_THAT(difference->text, Says({"step 4: ", text}));
  }
  training.run(1, {{"file", folder / "seed"}, {"seed", 1}});
  const auto outcome = run({example("diff_runs"), folder / "clean", folder / "seed"});
  CHECK(outcome.status == 1);
  CHECK_THAT(outcome.output, Says({"step 1: the options differ: seed is 0 and 1", "initial weights"}));

  // As an editor may save it, and as a crash may leave it.
  auto edited = "\xEF\xBB\xBF" + read_file(folder / "clean");
  for (auto end = edited.find('\n'); end != std::string::npos; end = edited.find('\n', end + 4))
    edited.replace(end, 1, "\r\n\r\n");
  write_file(folder / "edited", edited + R"({"step":7,"sam)");
  CHECK_THAT(run_ok({example("diff_runs"), folder / "clean", folder / "edited"}),
             Says({"agree in the 6 steps"}));
  for (const auto& [content, message] :
       std::map<std::string, std::string>{{"", "no step in common"},
                                          {"{\"step\":1}\n", "no fingerprint"},
                                          {"{\"step\":1,\"fingerprint\":1}\n", "damaged"},
                                          {"text", "line 1"}}) {
    write_file(folder / "other", content);
    CHECK_THROWS_MATCHES(diff_runs(folder / "clean", folder / "other"), FileError, Says({message}));
  }
}

TEST_CASE("fingerprints are the same on any layout, and a step of 4 ranks replays in one process",
          "[run][device]") {
  const TempDir folder;
  training.run(1, {{"file", folder / "alone"}});
  training.run(4, {{"file", folder / "job"}, {"directory", folder / "run"}, {"stop", 5}});
  fs::remove_all(folder / "run/step-0000000005");
  training.run(2, {{"file", folder / "job"}, {"directory", folder / "run"}});
  CHECK(read_file(folder / "job") == read_file(folder / "alone"));

  const auto before = fs::last_write_time(folder / "run");
  training.run(1, {{"file", folder / "replay"}, {"from", folder / "run/step-0000000002"}, {"stop", 3}});
  const auto [equal_steps, difference] = diff_runs(folder / "job", folder / "replay");
  CHECK(equal_steps == 1);
  CHECK(!difference);
  CHECK((fs::last_write_time(folder / "run") == before));
}

TEST_CASE("a branch goes on in its own directory, and loses nothing of the run that it left", "[run]") {
  const TempDir folder, results;
  const auto digest = training.run(1, {{"file", folder / "file"}, {"directory", folder / "run"}})[0];
  const auto original = read_file(folder / "file");
  Json branch{{"file", folder / "file"},
              {"directory", folder / "branch"},
              {"from", folder / "run/step-0000000002"},
              {"stop", 4}};
  training.run(2, branch);
  CHECK(read_file(folder / "file.1") == original);
  branch["stop"] = 6;
  CHECK_THAT(run_ok(training.command(1, branch, results.path())),
             Says({"resume_from is not used", "resumed after step 4"}));
  CHECK(RankProgram::read_results(1, results.path())[0] == digest);
  CHECK(diff_runs(folder / "file", folder / "file.1").equal_steps == 4);

  const auto resume = [&](const fs::path& from, const fs::path& directory) {
    Checkpointer(Group::single(), {.directory = directory, .resume_from = from}).resume();
  };
  CHECK_THROWS_MATCHES(resume(folder / "run/step-0000000002/", folder / "run"), OptionError,
                       Says({"would change"}));
  CHECK_THROWS_MATCHES(resume(folder / "absent", ""), FileError, Says({"no checkpoint"}));
  CHECK_THROWS_MATCHES(resume(folder / "run", ""), OptionError, Says({"step-0000000006"}));
  fs::resize_file(folder / "run/step-0000000002/tensors.safetensors", 10);
  CHECK_THROWS_MATCHES(resume(folder / "run/step-0000000002", ""), FileError, Says({"checksum"}));
}

TEST_CASE("a loss that is not finite names its micro-batch and samples, on whichever rank", "[run][device]") {
  const TempDir folder;
  CHECK_THAT(run_ok(training.command(3, {{"file", folder / "file"}, {"plant", "nan"}}, folder.path())),
             Says({"step 4 is skipped", "(from micro-batch 1, with samples 20, 21)"}));
}

/// The samples 4 to 11 cannot be loaded.
struct Damaged {
  std::int64_t size() const { return 20; }
  at::Tensor get(std::int64_t index) const {
    return index >= 4 && index < 12 ? throw std::runtime_error("bad sector") : torch::full({}, index);
  }
};

const RankProgram passing_over("passing over", [](Group& group, const Json& arguments) {
  Toy toy(group, {.batch = 4,
                  .micro_batch = 2,
                  .length = epochs(1),
                  .checkpoints = {.directory = arguments["directory"].get<std::string>(),
                                  .allow_changes = {"pass_over"}},
                  .loader = {.workers = arguments.value("workers", 0), .shuffle = false},
                  .stop = {.after_steps = arguments.value("stop", 9)},
                  .pass_over = {{2, 3}, {arguments.value("also", 5), arguments.value("also", 5)}}});
  auto numbers = Json::array();
  for (auto& step : toy.run.steps(Damaged())) {
    toy.train(step);
    numbers.push_back(step.number());
  }
  return Json{numbers, toy.run.progress().samples, toy.trainee.applied().updates};
});

TEST_CASE("steps that are passed over consume their samples, and load none", "[run]") {
  const TempDir whole, broken, results;
  CHECK(agreed(passing_over.run(3, {{"directory", whole.path()}, {"workers", 2}})) == Json{{1, 4}, 20, 2});
  CHECK(passing_over.run(1, {{"directory", broken.path()}, {"stop", 2}})[0] == Json{{1}, 8, 1});
  const auto refused =
      run(passing_over.command(2, {{"directory", broken.path()}, {"also", 1}}, results.path()));
  CHECK(refused.status != 0);
  CHECK_THAT(refused.output,
             Says({"pass_over begins at step 1", "resume_from"}) && !Says({"begins at step 2"}));
  CHECK(agreed(passing_over.run(2, {{"directory", broken.path()}, {"also", 6}})) == Json{{4, 5}, 20, 3});
  CHECK_THROWS_MATCHES(Run(Group::single(), {.micro_batch = 1, .pass_over = {{3, 2}}}), OptionError,
                       Says({"steps 3 to 2"}));
}

}  // namespace looking_back_test
