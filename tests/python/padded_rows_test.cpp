#include <lockstep/lockstep.hpp>
#include <lockstep/python/padded_rows.hpp>

#include "python/training.hpp"

namespace padded_rows_test {
using namespace python_training;
using Rows = std::vector<std::int64_t>;

NamedTensors file() {
  return {{"tokens", torch::tensor({1, 2, 3, 4, 5, 6})},
          {"tokens.lengths", torch::tensor({2, 1, 3})},
          {"tokens.padding", torch::scalar_tensor(-100, at::kLong)},
          {"label", torch::tensor({7, 8, 9})}};
}

TEST_CASE("rows of unequal length are padded to the longest of their batch", "[python]") {
  const lockstep::PaddedRows rows(file());
  CHECK(rows.size() == 3);
  CHECK(rows.lengths() == Rows{2, 1, 3});
  auto batch = rows.get_batch(Rows{2, 0});
  CHECK(batch.size() == 2);
  CHECK(batch["tokens"].equal(torch::tensor({{4, 5, 6}, {1, 2, -100}})));
  CHECK(batch["label"].equal(torch::tensor({9, 7})));
  CHECK(rows.get_batch(Rows{1})["tokens"].equal(torch::tensor({{3, -100}})));
  CHECK_THROWS_MATCHES(rows.get_batch(Rows{3}), OptionError, Says({"index is 3"}));
}

TEST_CASE("lengths that do not fit their rows are refused", "[python]") {
  auto tensors = file();
  tensors["tokens.lengths"] = torch::tensor(GENERATE(Rows{2, 1, 2}, Rows{2, 1, 4}, Rows{7, -1, 0}));
  CHECK_THROWS_MATCHES(PaddedRows(tensors), OptionError, Says({"do not add up"}));
  tensors.erase("tokens.padding");
  CHECK_THROWS_MATCHES(PaddedRows(tensors), OptionError, Says({"tokens.padding"}));
}

TEST_CASE("a resume knows padded rows by their values, and equal rows as InMemory does", "[python]") {
  const TempDir folder;
  const auto start = [&](auto dataset) {
    Run run(Group::single(),
            quiet({.micro_batch = 1, .length = steps(1), .checkpoints = {.directory = folder.path()}}));
    torch::nn::Embedding model(10, 1);
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    run.attach("model", model, optimizer);
    for (auto& step : run.steps(dataset)) {
      for (auto& batch : step) step.backward_mean(model(batch["label"]).mean(), 1);
      step.update();
    }
  };
  auto tensors = file();
  SECTION("unequal") {
    start(PaddedRows(tensors));
    start(PaddedRows(tensors));
    tensors["tokens"][3] = 0;
    CHECK_THROWS_MATCHES(start(PaddedRows(tensors)), Error, Says({"data"}));
  }
  SECTION("equal") {
    std::erase_if(tensors, [](const auto& each) { return each.first != "label"; });
    start(InMemory(tensors));
    CHECK_NOTHROW(start(PaddedRows(tensors)));
  }
}

}  // namespace padded_rows_test
