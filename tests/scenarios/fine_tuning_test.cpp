#include "checkpoint/models.hpp"
#include "support/training.hpp"

namespace fine_tuning_test {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;

TEST_CASE("an index of files loads, and only the files that are needed", "[checkpoint]") {
  const TempDir folder;
  torch::nn::Linear model(2, 2);
  save_safetensors({{{"net.weight", torch::ones({2, 2})}}}, folder / "1.safetensors");
  save_safetensors({{{"net.beta", torch::full({2}, 2.)}}}, folder / "2.safetensors");
  const auto load = [&](const std::string& index, const char* for_head = "") {
    write_file(folder / "model.safetensors.index.json", index);
    return load_weights(model, folder.path(),
                        {.prefix = "net.", .rename = [&](const std::string& name) -> std::string {
                           return name == "beta" ? "bias" : name == "head" ? for_head : name;
                         }});
  };
  const std::string index =
      R"({"weight_map": {"net.weight": "1.safetensors", "net.beta": "2.safetensors", "net.head": "3.safetensors"}})";
  CHECK(load("\xEF\xBB\xBF" + index + "\r\n").unexpected.empty());
  CHECK(model->bias.sum().item<int>() == 4);
  CHECK_THROWS_MATCHES(load(index, "head"), OptionError, Says({"the model lacks head"}));
  CHECK_THROWS_MATCHES(load(index, "bias"), FileError, Says({"3.safetensors"}));
  CHECK_THROWS_MATCHES(load("{}"), FileError, Says({"no weight_map"}));
  CHECK_THROWS_MATCHES(load(R"({"weight_map": {"net.weight": "2.safetensors"}})"), FileError,
                       Says({"lacks it"}));
  CHECK_THROWS_MATCHES(
      load_weights(model, folder / "1.safetensors", {.rename = [](const auto&) { return ""; }}), OptionError,
      Says({"the file lacks"}));
}

struct Adapted : torch::nn::Module {
  Adapted(double base_value, c10::Device device) {
    base->weight.detach().fill_(base_value);
    for (const auto& parameter : base->parameters()) parameter.requires_grad_(false);
    to(device);
  }
  torch::nn::Linear base =
      register_module("base", torch::nn::Linear(torch::nn::LinearOptions(1, 20000).bias(false)));
  torch::nn::Linear early = register_module("early", torch::nn::Linear(1, 1));
  torch::nn::Linear adapter = register_module("adapter", torch::nn::Linear(1, 1));
};

/// `early` is trained for a step and then frozen, so a resume cannot have it from the program.
const RankProgram adapting("fine-tuning: adapting", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.batch = 2,
                        .micro_batch = 1,
                        .length = steps(4),
                        .full_determinism = true,
                        .checkpoints = {.directory = arguments.value("directory", ""), .omit_frozen = true},
                        .stop = {.after_steps = arguments.value("stop", 4)}}));
  Adapted model(arguments.value("base", 0.5), group.device());
  torch::optim::AdamW optimizer(model.parameters(), 0.01);
  run.attach("model", model, optimizer);
  for (auto& step : run.steps(numbers(8))) {
    for (auto& x : step) step.backward_mean(model.base(model.adapter(model.early(x))).square().mean(), 1);
    step.update();
    for (const auto& parameter : model.early->parameters()) parameter.requires_grad_(false);
  }
  return Json(weights_digest(model));
});

TEST_CASE("a checkpoint that omits the frozen base is small, and refuses another base",
          "[checkpoint][device][extra]") {
  const TempDir folder, results;
  adapting.run(3, {{"directory", folder.path()}, {"stop", 2}});
  CHECK(fs::file_size(folder / "step-0000000002/tensors.safetensors") < 4000);
  const auto refused =
      run(adapting.command(2, {{"directory", folder.path()}, {"base", 0.25}}, results.path()));
  CHECK(refused.status == 1);
  CHECK_THAT(refused.output, Says({"base.weight", "frozen"}));
  const auto digest = adapting.run(1)[0];
  CHECK(agreed(adapting.run(2, {{"directory", folder.path()}})) == digest);

  Adapted same(0.5, device()), other(0.25, device());
  load_weights(same, folder.path());
  CHECK(weights_digest(same) == digest);
  CHECK_THROWS_MATCHES(load_weights(other, folder.path()), OptionError,
                       Says({"other frozen weights", "base.weight"}));
}

}  // namespace fine_tuning_test
