#include <lockstep/checkpoint/checkpointer.hpp>
#include <lockstep/checkpoint/detail/safetensors_header.hpp>
#include <lockstep/checkpoint/detail/safetensors_io.hpp>
#include <lockstep/checkpoint/weights.hpp>
#include <lockstep/train/model.hpp>

#include "checkpoint/models.hpp"
#include "support/files.hpp"

namespace weights_test {
using namespace checkpoint_models;
using support::Says;

TEST_CASE("equal weights give equal bytes, whatever their strides", "[checkpoint][device]") {
  const support::TempDir directory;
  Net first(1), second(2);
  second.turned.set_data(second.turned.contiguous());
  export_weights(first, directory / "new/first");
  load_weights(second, directory / "new/first");
  export_weights(second, directory / "second");
  CHECK(support::read_file(directory / "new/first") == support::read_file(directory / "second"));
}

TEST_CASE("an export may hold only what is trained, under other names", "[checkpoint]") {
  const support::TempDir directory;
  torch::nn::BatchNorm1d model(2);
  model->bias.requires_grad_(false);
  const auto rename = [](const std::string& name) {
    return name.starts_with("running") ? "" : "new." + name;
  };
  export_weights(model, directory / "part", {.trainable_only = true, .rename = rename});
  const auto written = load_safetensors(directory / "part").tensors;
  CHECK(written.size() == 2);
  CHECK(written.at("new.weight").equal(model->weight));
  CHECK(written.contains("new.num_batches_tracked"));
  CHECK_THROWS_MATCHES(
      export_weights(model, directory / "part", {.rename = [](const auto&) { return "one"; }}), OptionError,
      Says({"the name one"}));
}

TEST_CASE("one model's weights load from a checkpoint, or from the newest of a directory",
          "[checkpoint][device]") {
  const support::TempDir directory;
  Net generator(1), critic(2), loaded(3);
  auto checkpoints = checkpointer(directory.path());
  checkpoints.add("gan/generator", generator);
  CHECK_THROWS_MATCHES(load_weights(loaded, directory.path()), FileError, Says({"holds no checkpoint"}));
  checkpoints.save(1);
  checkpoints.add("gan/critic", critic);
  checkpoints.save(2);

  load_weights(loaded, directory / "step-0000000001");
  CHECK(digest(loaded) == digest(generator));
  load_weights(loaded, directory.path(), {.model = "gan/critic"});
  CHECK(digest(loaded) == digest(critic));
  CHECK_THROWS_MATCHES(load_weights(loaded, directory.path()), OptionError,
                       Says({"gan/critic, gan/generator"}));
  fs::resize_file(directory / "step-0000000001/tensors.safetensors", 9);
  CHECK_THROWS_MATCHES(load_weights(loaded, directory / "step-0000000001"), FileError, Says({"checksum"}));
}

TEST_CASE("weights that do not fit are refused, unless the options allow it", "[checkpoint]") {
  const support::TempDir directory;
  Net source(1), target(2);
  auto weights = lockstep::detail::state_dict(source);
  const auto before = digest(target);
  const auto load = [&](const LoadWeightsOptions& options) {
    save_safetensors({weights}, directory / "file");
    return load_weights(target, directory / "file", options);
  };

  weights["tied"] = weights["tied"] + 1;
  CHECK_THROWS_MATCHES(load({}), OptionError, Says({"first.weight and tied differ"}));
  weights.erase("tied");
  weights.erase("unused");
  weights["head"] = torch::ones({1});
  weights["turned"] = weights["turned"].to(at::kDouble);
  CHECK_THROWS_MATCHES(load({}), OptionError, Says({"F64 [3, 2]", "file lacks unused", "model lacks head"}));
  CHECK_THROWS_MATCHES(load({.prefix = "typo.", .allow_missing = true}), OptionError, Says({"none of"}));
  CHECK(digest(target) == before);

  const auto loaded = load({.allow_missing = true, .allow_unexpected = true, .convert_dtype = true});
  CHECK(loaded.missing == std::vector<std::string>{"unused"});
  CHECK(loaded.unexpected == std::vector<std::string>{"head"});
  CHECK(target.turned.equal(source.turned));
  load_weights(*Net(3).first, directory / "file", {.prefix = "first."});
}

TEST_CASE("Python's safetensors opens our files, and we open its files", "[checkpoint][extra]") {
  const support::TempDir directory;
  Safetensors ours{.tensors = {{"scalar", torch::tensor(2.5)}, {"empty/é", torch::empty({0, 3})}},
                   .metadata = {{"from", "c++"}}};
  for (const auto& [name, type] : lockstep::detail::safetensors_dtypes) {
    if (name.ends_with("FNUZ") || name == "F8_E8M0") continue;  // Only from its version 0.8 on.
    ours.tensors[std::string(name)] = torch::arange(6.).view({2, 3}).to(type).t();
  }
  save_safetensors(ours, directory / "ours.safetensors");
  torch::nn::Sequential model(torch::nn::Linear(3, 2), torch::nn::BatchNorm1d(2));
  export_weights(model, directory / "model.safetensors");
  auto checkpoints = checkpointer(directory / "run");
  checkpoints.add("model", model);
  checkpoints.save(1);
  const auto doubled = model->parameters()[0] * 2;

  support::run_ok({support::peer("python"), support::source_path("tests/checkpoint/safetensors_peer.py"),
                   directory.path()});

  const auto theirs = load_safetensors(directory / "theirs.safetensors");
  CHECK(theirs.metadata.at("from") == "python");
  save_safetensors({theirs.tensors, ours.metadata}, directory / "again.safetensors");
  CHECK(support::read_file(directory / "again.safetensors") ==
        support::read_file(directory / "ours.safetensors"));
  load_weights(model, directory / "doubled.safetensors");
  CHECK(model->parameters()[0].equal(doubled));
}

TEST_CASE("weights are renamed as they are loaded", "[checkpoint]") {
  const support::TempDir directory;
  torch::nn::Linear model(4, 2);
  const auto file = directory / "base.safetensors";
  lockstep::save_safetensors({.tensors = {{"gamma", torch::ones({2, 4})}, {"bias", torch::ones(2)}}}, file);
  lockstep::load_weights(
      model, file, {.rename = [](const std::string& name) { return name == "gamma" ? "weight" : name; }});
  lockstep::export_weights(model, file, lockstep::ExportOptions{.tied_copies = false});
  CHECK(lockstep::load_safetensors(file).tensors.at("weight").sum().item<int>() == 8);
}

}  // namespace weights_test
