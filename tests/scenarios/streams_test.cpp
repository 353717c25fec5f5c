#include <lockstep/lockstep.hpp>

#include "support/training.hpp"

namespace streams_test {
using namespace lockstep;
using support::Json;

/// Cannot restart, so the run ends with it.
struct Counting {
  int end = 0;
  bool own = false;
  int at = 0;

  std::optional<float> next() { return at < end ? std::optional(static_cast<float>(at++)) : std::nullopt; }
  bool sharded() const { return own; }
};

/// The steps' sizes, the samples left unused, and the final weights and buffers.
Json train(const Group& group, RunOptions options, auto source) {
  options.batch = 8;
  options.micro_batch = 2;
  options.full_determinism = true;
  Run run(group, support::quiet(options));
  torch::nn::Sequential model(torch::nn::Linear(1, 4), torch::nn::BatchNorm1d(4), torch::nn::Linear(4, 1));
  model->to(group.device());
  torch::optim::SGD optimizer(model->parameters(), 1e-3);
  run.attach("model", model, optimizer);

  Json result{{"left", 0}};
  for (auto& step : run.steps(source)) {
    for (auto& batch : step) {
      const auto x = batch.unsqueeze(1);
      step.backward_mean(torch::mse_loss(model->forward(x), x), x.size(0));
    }
    step.update();
    result["sizes"].push_back(step.size());
    result["left"] = step.left_unused();
  }
  result["weights"] = weights_digest(model);
  return result;
}

const support::RankProgram streams("data streams in a run", [](Group& group, const Json& arguments) {
  const std::filesystem::path folder = arguments.at("folder").get<std::string>();
  const auto resumed = [&](const std::string& name, RunOptions options, const Counting& stream) {
    options.checkpoints.directory = folder / name;
    for (const auto pause : {2, 100}) {
      options.stop.after_steps = pause;
      train(group, options, stream);
    }
    return train(group, options, stream);
  };
  const RunOptions shuffled{.loader = {.workers = 2, .shuffle_buffer = 8}};
  const RunOptions drain{.loader = {.workers = 1}};
  const RunOptions stop{.loader = {.workers = 1, .imbalance = Imbalance::stop_early}};
  const Counting own{.end = group.is_main() ? 12 : 20, .own = true};
  return Json{
      {"dataset", train(group, {.length = epochs(1), .loader = {.shuffle = false}}, support::numbers(50))},
      {"stream", train(group, {}, Counting{50})},
      {"endless", train(group, {.length = steps(3)}, Counting{std::numeric_limits<int>::max()})},
      {"shuffled", train(group, shuffled, Counting{50})},
      {"shuffled, resumed", resumed("shuffled", shuffled, Counting{50})},
      {"drain", train(group, drain, own)},
      {"drain, resumed", resumed("drain", drain, own)},
      {"stop", train(group, stop, own)},
      {"stop, resumed", resumed("stop", stop, own)}};
});

TEST_CASE("a run takes a stream as it takes a dataset, and resumes it with nothing lost", "[data]") {
  const support::TempDir folder;
  const auto runs = support::agreed(streams.run(2, {{"folder", folder.path().string()}}));
  CHECK(runs["stream"] == runs["dataset"]);
  CHECK(runs["endless"]["sizes"] == Json{8, 8, 8});
  CHECK(runs["shuffled"]["weights"] != runs["stream"]["weights"]);
  CHECK(runs["drain"]["sizes"] == Json{8, 8, 8, 4, 4});
  CHECK(runs["stop"]["sizes"] == Json{8, 8, 8});
  CHECK(runs["stop"]["left"] == 8);
  for (const std::string name : {"shuffled", "drain", "stop"}) {
    CAPTURE(name);
    CHECK(runs[name + ", resumed"]["weights"] == runs[name]["weights"]);
    CHECK_FALSE(runs[name + ", resumed"].contains("sizes"));
  }
}

}  // namespace streams_test
