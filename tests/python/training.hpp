#pragma once

#include <catch2/matchers/catch_matchers_floating_point.hpp>

#include "support/training.hpp"

/// The training that models.py does, for a model of either kind.
namespace python_training {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;

inline fs::path exported(const std::string& model, const std::string& file) {
  return fs::path(EXPORTED_DIR) / model / file;
}

/// The last step of an epoch has two micro-batches, of which one has a single sample.
inline RunOptions options_for(const Json& arguments) {
  at::globalContext().setAllowTF32CuDNN(false);
  return quiet({.batch = 10,
                .micro_batch = 2,
                .length = steps(6),
                .precision = arguments["model"] == "mixed" ? Precision::bf16 : Precision::fp32,
                .full_determinism = true,
                .checkpoints = {.directory = arguments.value("directory", "")},
                .loader = {.shuffle = false},
                .stop = {.after_steps = arguments.value("stop", 6)},
                .shard_optimizer = arguments.value("shard", false)});
}

/// Returns each step's loss and then that of an evaluation, and the weights' digest.
template <class Model, class Loss>
Json train(Run& run, const Group& group, Model& model, const Json& arguments, const Loss& loss_of) {
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0.05).momentum(0.9));
  run.attach("model", model, optimizer);
  InMemory rows(load_safetensors(exported(arguments["model"], "data.safetensors")).tensors);
  Json seen;
  for (auto& step : run.steps(rows)) {
    for (auto& batch : step) {
      if (arguments.contains("masks_of_python"))
        torch::manual_seed(100 * step.number() + step.micro_batch_index());
      const auto [loss, weight] = loss_of(batch);
      step.backward_mean(loss, weight);
    }
    seen["losses"].push_back(step.update().loss);
  }
  auto evaluation = run.evaluate(rows);
  for (auto& batch : evaluation) {
    const auto [loss, weight] = loss_of(batch);
    evaluation.add_mean("loss", loss, weight);
  }
  seen["losses"].push_back(evaluation.finish().metrics["loss"]);
  seen["digest"] = weights_digest(model);
  if (arguments.contains("export") && group.is_main())
    export_weights(model, arguments["export"].get<std::string>());
  return seen;
}

inline void check_against_python(const RankProgram& program, const std::string& model, double tolerance) {
  const TempDir folder;
  const auto weights = folder / "weights.safetensors";
  const auto losses =
      agreed(program.run(2, {{"model", model}, {"masks_of_python", true}, {"export", weights}}))["losses"];
  const auto expected = Json::parse(read_file(exported(model, "losses.json")));
  REQUIRE(losses.size() == expected.size());
  for (std::size_t step = 0; step < losses.size(); ++step)
    CHECK_THAT(losses[step].get<double>(),
               Catch::Matchers::WithinAbs(expected[step].get<double>(), tolerance));

  const auto output =
      run_ok({peer("python"), "-B", source_path("tests/python/models.py"), "evaluate", model, weights});
  CHECK_THAT(std::stod(output.substr(output.rfind("loss ") + 5)),
             Catch::Matchers::WithinAbs(losses.back().get<double>(), tolerance));
}

inline void check_on_any_layout(const RankProgram& program, const std::string& model) {
  const auto expected = program.run(1, {{"model", model}})[0];
  CHECK(agreed(program.run(2, {{"model", model}})) == expected);
  CHECK(agreed(program.run(3, {{"model", model}})) == expected);
  const TempDir folder;
  program.run(3, {{"model", model}, {"directory", folder.path()}, {"stop", 2}, {"shard", true}});
  const auto resumed = agreed(program.run(2, {{"model", model}, {"directory", folder.path()}}));
  CHECK(resumed["losses"].size() == 5);
  CHECK(resumed["digest"] == expected["digest"]);
}

}  // namespace python_training
