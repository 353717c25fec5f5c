#include "support/training.hpp"

namespace evaluation_test {
using namespace lockstep;
using namespace support;

const RankProgram evaluate("evaluate", [](Group& group, const Json&) {
  const auto over = [&](std::int64_t size, const EvaluationOptions& options) {
    auto dataset = numbers(size);
    Evaluation evaluation(group, {}, dataset, options);
    for (auto& ids : evaluation) {
      evaluation.add_mean("accuracy", (ids < 2).to(torch::kDouble).mean(), ids.size(0));
      evaluation.add_sum("noise", torch::rand({}, group.device()));
      evaluation.gather("ids", ids);
    }
    const auto result = evaluation.finish();
    return Json{{"accuracy", result.metrics["accuracy"]},
                {"noise", result.metrics["noise"]},
                {"ids", values_of(result.rows.at("ids"))},
                {"samples", result.samples}};
  };
  return Json{over(10, {.micro_batch = 3}), over(24, {.micro_batch = 4}),
              over(27, {.micro_batch = 4, .drop_last = true}),
              over(99, {.micro_batch = 8, .max_batches = 3, .workers = 2}), over(1, {.micro_batch = 4})};
});

TEST_CASE("evaluation counts every sample once and keeps the dataset's order, on any layout",
          "[train][device]") {
  const auto alone = evaluate.run(1)[0];
  CHECK(alone[0]["accuracy"].get<double>() == Catch::Approx(0.2));
  CHECK(alone[0]["samples"] == 10);
  for (const int index : {1, 2, 3}) {
    CHECK(alone[index]["ids"] == Json(values_of(torch::arange(24))));
    CHECK(alone[index]["samples"] == 24);
  }
  for (const int ranks : {2, 4}) CHECK(agreed(evaluate.run(ranks)) == alone);
}

const RankProgram train_and_evaluate("train_and_evaluate", [](Group& group, const Json& arguments) {
  Json digests;
  for (const bool evaluating : {false, true}) {
    Run run(group, quiet({.batch = 4,
                          .micro_batch = 4,
                          .length = steps(3),
                          .full_determinism = arguments["exact"].get<bool>(),
                          .reduction = {.bucket_bytes = 64}}));
    torch::nn::Sequential model(torch::nn::Linear(1, 8), torch::nn::BatchNorm1d(8), torch::nn::Dropout(),
                                torch::nn::Dropout());
    model->to(group.device());
    model[3]->eval();
    torch::optim::SGD optimizer(model->parameters(), 0.01);
    run.attach("model", model, optimizer);
    auto dataset = numbers(12);
    for (auto& step : run.steps(dataset)) {
      for (auto& ids : step)
        step.backward_mean(model->forward(ids.unsqueeze(1)).square().mean(), ids.size(0));
      if (evaluating) {
        auto evaluation = run.evaluate(dataset);
        for (auto& ids : evaluation) {
          const auto output = model->forward(ids.unsqueeze(1)) + torch::rand({}, group.device());
          if (output.requires_grad() || model[2]->is_training()) throw std::logic_error("not evaluating");
          model->buffers()[0] += 1;
          evaluation.add_sum("output", output.sum());
        }
        evaluation.finish();
      }
      step.update();
      model->parameters()[0].detach() += torch::rand({}, group.device());
    }
    digests.push_back(weights_digest(model));
  }
  return digests;
});

// One rank has buckets in flight during the evaluation, and the others have no micro-batch.
TEST_CASE("evaluating does not change the training that follows, even before the update", "[train][device]") {
  const auto [ranks, exact] = GENERATE(table<int, bool>({{2, false}, {3, false}, {3, true}}));
  const auto digests = agreed(train_and_evaluate.run(ranks, {{"exact", exact}}));
  CHECK(digests[0] == digests[1]);
}

TEST_CASE("mistakes in an evaluation are explained", "[train]") {
  auto dataset = numbers(9);
  const auto group = Group::single();
  CHECK_THROWS_MATCHES(Evaluation(group, {}, dataset, {}), OptionError, Says({"micro_batch is 0"}));
  Evaluation evaluation(group, {}, dataset, {.micro_batch = 2});
  CHECK_THROWS_MATCHES(evaluation.add_sum("early", 1), UsageError, Says({"inside the loop"}));
  for (auto& ids : evaluation) {
    CHECK_THROWS_MATCHES(evaluation.add_sum("many", ids), OptionError, Says({"2 elements", "sum()"}));
    break;
  }
  CHECK(torch::GradMode::is_enabled());
  CHECK_THROWS_MATCHES(evaluation.finish(), UsageError, Says({"max_batches"}));
  CHECK_THROWS_MATCHES(Metrics({{"loss", 1}})["los"], OptionError, Says({"\"los\"", "\"loss\""}));
}

}  // namespace evaluation_test
