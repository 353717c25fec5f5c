#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>
#include <lockstep/python/script_model.hpp>

#include "support/ranks.hpp"

namespace python_api {

TEST_CASE("api: a compiled model gives a loss and its weight", "[api]") {
  lockstep::CompiledModel model(EXPORTED_DIR "/mixed/model.pt2", support::device());
  const auto x = torch::ones({3, 4}, support::device());
  const lockstep::WeightedLoss loss = model.loss(x, x);
  CHECK(loss.weight.item<double>() == 3);
  CHECK(model.forward(x, x)[0].equal(loss.mean));
  CHECK(model.precision() == lockstep::Precision::bf16);
}

TEST_CASE("api: a TorchScript module is a module", "[api]") {
  const std::filesystem::path path = EXPORTED_DIR "/scripted/model.pt";
  const auto x = torch::ones({3, 4});
  lockstep::ScriptModel model(path);
  const at::Tensor prediction = model.forward(x).toTensor();
  CHECK(model.run_method("forward", x).toTensor().sizes() == prediction.sizes());
  CHECK(lockstep::ScriptModel(torch::jit::load(path.string())).parameters().size() ==
        model.parameters().size());
}

}  // namespace python_api
