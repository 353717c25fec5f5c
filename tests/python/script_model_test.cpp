#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>
#include <lockstep/python/script_model.hpp>

#include "python/training.hpp"
#include "support/ranks.hpp"

namespace script_model_test {
using namespace python_training;

const RankProgram training("script model", [](Group& group, const Json& arguments) {
  Run run(group, options_for(arguments));
  ScriptModel model(exported("scripted", "model.pt"), group.device());
  return train(run, group, model, arguments, [&](const NamedTensors& batch) {
    return std::pair(torch::mse_loss(model.forward(batch.at("x")).toTensor(), batch.at("y")),
                     batch.at("x").size(0));
  });
});

TEST_CASE("a TorchScript model has Python's losses, and load_state_dict takes its weights", "[python]") {
  check_against_python(training, "scripted", 1e-4);
}

TEST_CASE("a TorchScript model has the same bits on 1, 2 and 3 ranks, and across a resume", "[python]") {
  check_on_any_layout(training, "scripted");
}

TEST_CASE("on a CPU, the graph executor would change that model's gradients after some calls", "[python]") {
  auto module = torch::jit::load(exported("scripted", "model.pt").string());
  module.eval();
  const auto x = torch::arange(256.).sin().view({64, 4});
  const auto weight = *module.parameters().begin();
  const auto stays = [&](const auto& forward) {
    const auto gradient = [&] {
      return torch::autograd::grad({forward().toTensor().square().sum()}, {weight})[0];
    };
    const auto first = gradient();
    for (int call = 0; call < 5; ++call) gradient();
    return gradient().equal(first);
  };
  CHECK(!stays([&] { return module.forward({x}); }));
  ScriptModel model(module);
  model.eval();
  CHECK(stays([&] { return model.forward(x); }));
}

const RankProgram traced("script model: traced", [](Group& group, const Json& arguments) {
  ScriptModel model(exported("scripted", "traced.pt"), group.device());
  model.train(arguments["training"]);
  return Json(model.forward(torch::ones({2, 4}, group.device())).toTensor().numel());
});

TEST_CASE("what TorchScript cannot do is refused", "[python]") {
  const TempDir results;
  for (const bool in_training : {true, false}) {
    const auto [status, output] = run(traced.command(1, {{"training", in_training}}, results.path()));
    CHECK(status == (in_training ? 1 : 0));
    CHECK(Says({"aten::dropout is fixed", "torch.jit.script"}).match(output) == in_training);
  }
  ScriptModel counting(exported("scripted", "counting.pt"));
  CHECK_THROWS_MATCHES(counting.forward(torch::ones(1)), UsageError, Says({"assigns calls", "buffer"}));
  CHECK_THROWS_MATCHES(ScriptModel(exported("convnet", "model.pt2")), FileError, Says({"torch.jit.save"}));
  CHECK_THROWS_MATCHES(ScriptModel(results / "absent.pt"), FileError, Says({"absent.pt"}));
}

TEST_CASE("a TorchScript module is a module", "[python]") {
  const std::filesystem::path path = EXPORTED_DIR "/scripted/model.pt";
  const auto x = torch::ones({3, 4});
  lockstep::ScriptModel model(path);
  const at::Tensor prediction = model.forward(x).toTensor();
  CHECK(model.run_method("forward", x).toTensor().sizes() == prediction.sizes());
  CHECK(lockstep::ScriptModel(torch::jit::load(path.string())).parameters().size() ==
        model.parameters().size());
}

}  // namespace script_model_test
