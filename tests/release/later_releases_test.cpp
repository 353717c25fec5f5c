// 0.2.0/ and 0.3.0/ hold what those versions stored on three ranks after five steps.
#include "support/training.hpp"

// The stored runs know their model by this namespace.
namespace second_release_test {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;

struct Model : torch::nn::Module {
  at::Tensor narrow = register_parameter("narrow", torch::ones(3, at::kBFloat16));
  at::Tensor wide = register_parameter("wide", torch::ones(2));
  at::Tensor base = register_parameter("base", torch::arange(4, at::kFloat), /*requires_grad=*/false);
  at::Tensor seen = register_buffer("seen", torch::zeros({}));
};

struct Walker {
  at::Tensor place;
  std::int64_t moves = 0;

  void fields(auto&& field) {
    field("place", place);
    field("moves", moves);
  }
};

/// Trains on a mixture or on parts. All numbers are short binary fractions, so any processor gives the same.
const RankProgram training("later release: run", [](Group& group, const Json& arguments) {
  const fs::path folder = arguments["folder"].get<std::string>();
  const bool on_parts = folder.filename() == "parts";
  RunOptions options{.seed = 9,
                     .batch = 8,
                     .micro_batch = 2,
                     .length = steps(9),
                     .full_determinism = true,
                     .checkpoints = {.directory = folder, .omit_frozen = true},
                     .stop = {.after_steps = arguments["stop"].get<int>()},
                     .settings = {.match_if_saved = {{"heads", arguments.value("heads", "4")}}},
                     .max_ranks = 3,
                     .shard_optimizer = group.size() > 1,
                     .pass_over = {{7, 7}},
                     .fingerprints = folder / "fingerprints.jsonl"};
  if (!on_parts)
    options.loader.sampling = Mixture({{"few", 3, 1}, {"many", 13, 3}}, {{.from = 48, .weights = {1, 1}}});
  Run run(group, quiet(options));
  Model model;
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0x1p-8).momentum(0.5));
  run.attach("model", ModelRef(model, {.summed = {"seen"}}), optimizer, constant(), {.master_weights = true});

  const auto train = [&](auto&& steps, const auto& input_of) {
    for (auto& step : steps) {
      for (auto& item : step) {
        const at::Tensor x = input_of(item);
        model.seen += x;
        step.backward_sum(x * (model.narrow.to(at::kFloat).sum() + model.wide.sum() * model.base[2]), 2);
      }
      step.update();
    }
  };
  if (on_parts) {
    const auto walkers =
        run.add_parts("walkers", 4, [](std::int64_t /*index*/) { return Walker{torch::randint(8, {})}; });
    train(run.steps(walkers),
          [](Walker& walker) { return walker.place.add_(torch::randint(3, {})) + ++walker.moves; });
  } else {
    train(run.steps(numbers(16)), [](const at::Tensor& ids) { return ids.sum(); });
  }
  return Json{values_of(model.narrow), values_of(model.wide), values_of(model.seen)};
});

/// A loop with no Run, on weighted samples.
const RankProgram own_loop("later release: own loop", [](Group& group, const Json& arguments) {
  DistributedSampler sampler({.size = 6,
                              .layout = group.layout(),
                              .seed = 9,
                              .batch_size = 2,
                              .sharding = Sharding::split_batches,
                              .micro_batch = 1,
                              .sampling = SampleWeights({1, 0, 2, 3, 1, 1})});
  OneWeight model(torch::kCPU);
  torch::optim::SGD optimizer(model.parameters(), torch::optim::SGDOptions(0.25).momentum(0.5));
  DataParallel parallel(group, model, optimizer,
                        {.full_determinism = true,
                         .loss_scaler = LossScalerOptions{.growth_interval = 3},
                         .shard_optimizer = true});
  Checkpointer checkpointer(group, {.directory = arguments["folder"].get<std::string>()});
  checkpointer.add("sampler", sampler);
  checkpointer.add("model", model);
  checkpointer.add("optimizer", model, optimizer);
  checkpointer.add("parallel", parallel);
  auto step = checkpointer.resume().value_or(0);
  while (step < arguments["stop"].get<int>()) {
    const auto batch = sampler.next_batch();
    if (!batch) continue;
    parallel.begin_step(step++, sampler.last_step().micro_batches);
    for (const auto index : batch->items) parallel.backward_sum(model.weight * index, 1);
    parallel.update();
  }
  checkpointer.save(step);
  return Json{values_of(model.weight), parallel.loss_scale()};
});

TEST_CASE("what versions 0.2.0 and 0.3.0 stored goes on as an unbroken run does", "[release]") {
  const std::string name = GENERATE("mixture", "parts", "own_loop");
  const std::string version = GENERATE("0.2.0", "0.3.0");
  CAPTURE(name, version);
  const auto& program = name == "own_loop" ? own_loop : training;
  const TempDir stored, unbroken;
  fs::copy(source_path("tests/release") / version, stored.path(), fs::copy_options::recursive);
  REQUIRE(newest_checkpoint(stored / name).value().step == 5);
  CHECK(agreed(program.run(2, {{"folder", stored / name}, {"stop", 9}})) ==
        program.run(1, {{"folder", unbroken / name}, {"stop", 9}})[0]);
  if (name == "own_loop") return;
  const auto [equal_steps, difference] =
      diff_runs(stored / name / "fingerprints.jsonl", unbroken / name / "fingerprints.jsonl");
  CHECK(difference.value_or(RunDifference()).text.empty());
  CHECK(equal_steps == 8);
}

TEST_CASE("a refused resume from an earlier version is undone without complaint", "[release]") {
  const TempDir stored;
  fs::copy(source_path("tests/release/0.2.0"), stored.path(), fs::copy_options::recursive);
  const auto outcome =
      run(training.command(1, {{"folder", stored / "mixture"}, {"stop", 9}, {"heads", "8"}}, stored.path()));
  CHECK_THAT(outcome.output, Says({"cannot resume", "heads"}) && !Says({"warning"}));
}

}  // namespace second_release_test
