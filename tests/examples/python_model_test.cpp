#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>

#include "python/training.hpp"

namespace python_model_test {
using namespace python_training;

Arguments python_model(const std::string& model, const std::string& data) {
  return {example("python_model"), "--model",  exported(model, "model.pt2"),       "--data",
          exported(model, data),   "--device", device().is_cpu() ? "cpu" : "cuda", "--full-determinism"};
}

TEST_CASE("python_model exports the same bytes on any layout, and across a resume", "[python]") {
  const TempDir folder;
  const auto train = [&](const char* ranks, const char* name, const Arguments& more = {}) {
    return run_ok(python_model("convnet", "data.safetensors") +
                  Arguments{"--validation", exported("convnet", "data.safetensors"), "--steps", "7",
                            "--nproc", ranks, "--export", folder / name} +
                  more);
  };
  CHECK_THAT(train("1", "whole"), Says({"validation loss"}));
  const Arguments saving{"--checkpoint-dir", folder / "run", "--omit-frozen"};
  train("3", "resumed", saving + Arguments{"--stop-after", "4"});
  CHECK_THAT(train("2", "resumed", saving), Says({"resumed after step 4"}));
  CHECK(read_file(folder / "resumed") == read_file(folder / "whole"));
}

/// The validation rows have a token that training never sees, so their loss rises.
TEST_CASE("python_model fine-tunes on rows of unequal length by flags alone", "[python]") {
  const TempDir folder;
  const auto tune = [&](const std::string& name, const Arguments& more) {
    const auto here = folder / name;
    return run_ok(python_model("transformer", "uneven.safetensors") +
                  Arguments{"--validation", exported("transformer", "unlike.safetensors"), "--epochs=3",
                            "--lr=0.06", "--warmup=2", "--schedule=linear", "--weight-decay=0.1",
                            "--max-grad-norm=1", "--eval-every=2", "--export-best", "--checkpoint-dir",
                            here / "run", "--log", here / "log", "--export", here / "best"} +
                  more);
  };
  CHECK_THAT(tune("whole", {}), Says({"validation loss", "validation accuracy"}));
  tune("resumed", {"--nproc=3", "--stop-after=3"});
  tune("resumed", {"--nproc=2"});
  CHECK(read_file(folder / "resumed/best") == read_file(folder / "whole/best"));

  std::istringstream log(read_file(folder / "whole/log"));
  double least = std::numeric_limits<double>::infinity();
  int step = 0;
  for (std::string line; std::getline(log, line); ++step) {
    const auto record = Json::parse(line);
    const double rate = 0.06 * (step < 2 ? step / 2.0 : (9 - step) / 7.0);
    CHECK_THAT(record["lr"].get<double>(), Catch::Matchers::WithinAbs(rate, 1e-9));
    CHECK(record.contains("validation_loss") == (step % 2 == 1));
    least = std::min(least, record.value("validation_loss", least));
  }
  CHECK(step == 9);
  const auto last = newest_checkpoint(folder / "whole/run").value_or(CheckpointInfo());
  const auto best = best_checkpoint(folder / "whole/run", Better::lower).value_or(CheckpointInfo());
  CHECK(last.step == 9);
  CHECK(best.step < 9);
  CHECK(last.score > least);
  CHECK(best.score == least);
  CompiledModel kept(exported("transformer", "model.pt2"), device());
  CompiledModel written(exported("transformer", "model.pt2"), device());
  load_weights(kept, best.path);
  load_weights(written, folder / "whole/best");
  CHECK(weights_digest(written) == weights_digest(kept));
}

TEST_CASE("python_model exports what training changes under other names", "[python]") {
  const TempDir folder;
  run_ok(python_model("convnet", "data.safetensors") + Arguments{"--steps=1", "--trainable-only", "--rename",
                                                                 "body=", "1=norm", "hea=x", "--export",
                                                                 folder / "adapter"});
  std::vector<std::string> names;
  for (const auto& [name, tensor] : load_safetensors(folder / "adapter").tensors) names.push_back(name);
  CHECK(names == std::vector<std::string>{"0.bias", "0.weight", "head.bias", "head.weight", "norm.bias",
                                          "norm.num_batches_tracked", "norm.running_mean", "norm.running_var",
                                          "norm.weight", "unused"});
}

TEST_CASE("python_model refuses a row that the graph cannot take before it trains", "[python]") {
  CHECK_THAT(run(python_model("transformer", "too_long.safetensors")).output, Says({"row 23 does not fit"}));
}

}  // namespace python_model_test
