#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/checkpoint/weights.hpp>
#include <lockstep/train/model.hpp>

#include "support/files.hpp"

namespace checkpoint_api {

struct History {
  int version = 1;
  double best_loss = std::numeric_limits<double>::infinity();
  std::vector<double> losses{};

  void fields(auto&& field) {
    field("version", version);
    field("best_loss", best_loss);
    field("losses", losses);
  }
};
static_assert(lockstep::Saveable<History> && lockstep::Saveable<torch::nn::Linear>);
static_assert(!lockstep::Saveable<std::vector<void*>> && !lockstep::Saveable<const int>);

double train_one_step(torch::nn::Linear& model, torch::optim::Optimizer& optimizer) {
  optimizer.zero_grad();
  const auto loss = model(torch::ones({1, 4})).square().sum();
  loss.backward();
  optimizer.step();
  return loss.item<double>();
}

void train(const lockstep::Group& group, const std::filesystem::path& directory, std::int64_t steps) {
  torch::nn::Linear model(4, 2);
  torch::optim::AdamW optimizer(model->parameters(), 1e-2);
  History history;

  lockstep::Checkpointer checkpoints(
      group, {.directory = directory, .keep = 2, .keep_best = lockstep::Better::lower, .background = true});
  checkpoints.add("model", model);
  checkpoints.add("optimizer", model, optimizer);
  checkpoints.add("history", history);
  const auto done = checkpoints.resume({.must_match = {{"seed", "42"}}, .affect_bits = {{"threads", "1"}}});

  for (auto step = done.value_or(0) + 1; step <= steps; ++step) {
    const double loss = train_one_step(model, optimizer);
    history.losses.push_back(loss);
    if (step % 5 == 0) checkpoints.save(step, loss);
  }
  checkpoints.wait();
  CHECK(std::ssize(history.losses) == steps);
}

TEST_CASE("api: a loop saves, resumes and finds its checkpoints", "[api]") {
  const support::TempDir temporary;
  const auto& directory = temporary.path();
  train(lockstep::Group::single(), directory, 10);
  train(lockstep::Group::single(), directory, 15);

  const std::vector<lockstep::CheckpointInfo> all = lockstep::list_checkpoints(directory);
  CHECK(all.back().step == 15);
  CHECK(all.back().score.has_value());
  CHECK(lockstep::newest_checkpoint(directory)->path == all.back().path);
  CHECK(lockstep::best_checkpoint(directory, lockstep::Better::higher).has_value());

  torch::nn::Linear model(4, 2);
  const auto best = lockstep::best_checkpoint(directory, lockstep::Better::lower);
  lockstep::load_weights(model, best->path, {.model = "model"});
  lockstep::export_weights(model, directory / "best.safetensors");

  const lockstep::LoadWeightsOptions lenient{
      .prefix = "", .allow_missing = true, .allow_unexpected = true, .convert_dtype = true};
  const lockstep::LoadedWeights loaded =
      lockstep::load_weights(*model, directory / "best.safetensors", lenient);
  CHECK((loaded.missing.empty() && loaded.unexpected.empty()));

  const auto digest = lockstep::weights_digest(std::as_const(model));
  lockstep::export_weights(std::as_const(*model), directory / "again.safetensors");
  lockstep::load_weights(model.ptr(), directory / "again.safetensors");
  CHECK(lockstep::weights_digest(std::as_const(*model)) == digest);
}

TEST_CASE("api: fine-tuning renames weights, and leaves out what it can", "[api]") {
  const support::TempDir directory;
  torch::nn::Linear model(4, 2);
  const auto file = directory / "base.safetensors";
  lockstep::save_safetensors({.tensors = {{"gamma", torch::ones({2, 4})}, {"bias", torch::ones(2)}}}, file);
  lockstep::load_weights(
      model, file, {.rename = [](const std::string& name) { return name == "gamma" ? "weight" : name; }});
  lockstep::export_weights(model, file, lockstep::ExportOptions{.tied_copies = false});
  CHECK(lockstep::load_safetensors(file).tensors.at("weight").sum().item<int>() == 8);
  CHECK(lockstep::CheckpointOptions{.omit_frozen = true}.omit_frozen);
}

TEST_CASE("api: without a directory there are no checkpoints", "[api]") {
  const lockstep::CheckpointOptions options{.every = lockstep::steps(100),
                                            .keep_best = std::nullopt,
                                            .allow_changes = {"seed"},
                                            .lock_timeout = std::chrono::seconds(5)};
  lockstep::Checkpointer checkpoints(lockstep::Group::single(), options);
  checkpoints.save(1);
  CHECK(!checkpoints.resume(lockstep::RunSettings{}));
}

TEST_CASE("api: tensors go to a safetensors file and back", "[api]") {
  const support::TempDir directory;
  const auto path = directory / "table.safetensors";

  lockstep::save_safetensors({.tensors = {{"table", torch::eye(3)}}, .metadata = {{"unit", "metre"}}}, path);
  const lockstep::Safetensors file = lockstep::load_safetensors(path);
  const lockstep::NamedTensors& tensors = file.tensors;

  CHECK(tensors.at("table").equal(torch::eye(3)));
  CHECK(file.metadata.at("unit") == "metre");
}

}  // namespace checkpoint_api
