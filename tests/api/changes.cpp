#include <lockstep/lockstep.hpp>
#include <lockstep/run/number_flags.hpp>

#include "support/files.hpp"

namespace changes_api {

TEST_CASE("api: a run that is changed on purpose", "[api]") {
  const support::TempDir folder;
  const auto& directory = folder.path();
  const auto group = lockstep::Group::single();
  const int heads = 4;
  for (const double lr : {0.1, 0.01}) {
    lockstep::Run run(group, {.micro_batch = 1,
                              .length = lockstep::steps(1000),
                              .checkpoints = {.directory = directory, .allow_changes = {"lr"}},
                              .settings = {.match_if_saved = {{"heads", std::to_string(heads)}}}});
    torch::nn::BatchNorm1d model(2), average(2);
    model->register_buffer("mask", torch::ones(2));
    model->register_buffer("tokens_per_expert", torch::zeros(2));
    torch::optim::SGD optimizer(model->parameters(), lr);
    const lockstep::BufferOptions buffers{.constant = {"mask"}, .summed = {"tokens_per_expert"}};
    const auto trainee = run.attach("model", lockstep::ModelRef(model, buffers), optimizer);
    run.add("average", lockstep::ModelRef(average));
    for (auto& step : run.steps()) {
      for (auto& positions : step) step.backward_sum(model->weight.sum(), positions.size);
      CHECK(step.update().lr == lr);
      lockstep::average_weights(average, torch::nn::BatchNorm1d(2), 0.01);
      trainee.scheduler().set_peaks({lr / 2});
      run.checkpoint();
      break;
    }
    CHECK(trainee.gradient_scale() == 1);
  }
}

TEST_CASE("api: some of a folder's files", "[api]") {
  const support::TempDir temporary;
  const auto& folder = temporary.path();
  support::write_file(folder / "train_0.bin", std::string(32, '\0'));
  const lockstep::TokenFiles training(folder / "train_*.bin",
                                      {.context = 1, .raw = lockstep::RawTokens::uint64});
  const lockstep::ShardsOrigin& origin = training.shards().origin();
  CHECK(origin.digest.size() == 16);
  CHECK(lockstep::list_files(lockstep::Paths{folder, folder / "train_0.bin"}).size() == 2);
}

TEST_CASE("api: flags of one's own, in decimal", "[api]") {
  CLI::App app;
  int context = 0;
  double lr = 0;
  app.add_option("--context", context);
  app.add_option("--lr", lr);
  lockstep::read_numbers_in_decimal(app);
  app.parse("--context 064 --lr 3e-4");
  CHECK(std::pair(context, lr) == std::pair(64, 3e-4));
  CHECK_THROWS_AS(app.parse("--lr 1,5"), CLI::ValidationError);
  CHECK(lockstep::count_from("1.5K") == 1500);
}

}  // namespace changes_api
