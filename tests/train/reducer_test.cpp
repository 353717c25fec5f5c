#include <catch2/matchers/catch_matchers_string.hpp>
#include "support/training.hpp"

namespace reducer_test {
using namespace lockstep;
using namespace support;

torch::nn::Sequential two_layers(c10::Device device) {
  torch::nn::Sequential model(torch::nn::Linear(5, 300), torch::nn::Tanh(), torch::nn::Linear(300, 1));
  model->to(device);
  return model;
}

/// 35 samples in batches of 16: two whole steps, then one of 3 that leaves most ranks with nothing.
const RankProgram against_plain_loop("against_plain_loop", [](Group& group, const Json&) {
  double largest_difference = 0;
  for (const bool exact : {false, true}) {
    Run run(group, quiet({.batch = 16,
                          .micro_batch = 3,
                          .length = steps(6),
                          .full_determinism = exact,
                          .loader = {.shuffle = false},
                          .reduction = {.bucket_bytes = 1000}}));
    const auto inputs = torch::randn({35, 5}).to(group.device());
    torch::manual_seed(group.rank());  // attach must make the weights equal
    auto model = two_layers(group.device());
    torch::optim::SGD optimizer(model->parameters(), 0.1);
    run.attach("model", model, optimizer, constant(), {.max_grad_norm = 0.5});

    torch::manual_seed(0);
    auto plain = two_layers(group.device());
    torch::optim::SGD plain_optimizer(plain->parameters(), 0.1);
    const auto compare = [&](const at::Tensor& ours, const at::Tensor& theirs) {
      largest_difference = std::max(largest_difference, (ours - theirs).abs().max().item<double>());
    };

    for (auto& step : run.steps(InMemory(inputs.cpu()))) {
      const auto all = inputs.split(16)[(step.number() - 1) % 3];
      plain_optimizer.zero_grad();
      const auto plain_loss = torch::mse_loss(plain->forward(all), all.sum(1, true));
      plain_loss.backward();

      for (auto& x : step) step.backward_mean(torch::mse_loss(model->forward(x), x.sum(1, true)), x.size(0));
      if (step.number() % 2 == 0) {
        step.reduce();
        for (std::size_t i = 0; i < 4; ++i)
          compare(model->parameters()[i].grad(), plain->parameters()[i].grad());
      }
      const auto result = step.update();
      const double plain_norm = torch::nn::utils::clip_grad_norm_(plain->parameters(), 0.5);
      plain_optimizer.step();
      compare(plain_loss.cpu(), torch::tensor(result.loss));
      compare(torch::tensor(result.grad_norm / plain_norm), torch::tensor(1.0));
      for (std::size_t i = 0; i < 4; ++i) compare(model->parameters()[i], plain->parameters()[i]);
    }
    check_replicas(group, model);
  }
  return Json(largest_difference);
});

TEST_CASE("gradients, clipping and weights are those of a plain one-process loop", "[train][device]") {
  for (const auto& difference : against_plain_loop.run(GENERATE(1, 2, 3)))
    CHECK(difference.get<double>() < 1e-5);
}

/// Each sample is a micro-batch with the given tokens and loss sum.
const RankProgram weigh("weigh", [](Group& group, const Json& arguments) {
  const auto tokens = arguments["tokens"].get<std::vector<double>>();
  const auto sums = arguments["sums"].get<std::vector<double>>();
  Run run(group, quiet({.batch = std::ssize(tokens), .micro_batch = 1, .length = steps(4)}));
  OneWeight model(group.device());
  torch::optim::SGD optimizer(model.parameters(), 0.0);
  run.attach("model", model, optimizer);
  Json seen;
  for (auto& step : run.steps()) {
    for ([[maybe_unused]] auto& positions : step) {
      const auto count = tokens[step.micro_batch_index()];
      const auto sum = model.weight * sums[step.micro_batch_index()];
      if (step.number() == 1) step.backward_sum(sum, count);
      if (step.number() == 2) step.backward_mean(sum / count, count);
      if (step.number() == 3) step.backward_mean(sum / count, torch::tensor(count).to(group.device()));
      if (step.number() == 4 && count > 0) step.backward_sum(sum, count);
    }
    const auto result = step.reduce();
    seen.push_back(
        {result.loss, result.applied() ? model.weight.grad().item<double>() : 0, result.applied()});
    step.update();
  }
  return seen;
});

void expect_weighted(int ranks, const Json& arguments, double mean) {
  const auto seen = agreed(weigh.run(ranks, arguments));
  REQUIRE(seen.size() == 4);
  for (const auto& step : seen) {
    CHECK(step[0].get<double>() == Catch::Approx(mean));
    CHECK(step[1].get<double>() == Catch::Approx(mean));
    CHECK(step[2] == true);
  }
}

TEST_CASE("a step's loss is the mean over its tokens, not over its micro-batches", "[train][device]") {
  expect_weighted(1, {{"tokens", {2, 6}}, {"sums", {8, 6}}}, 1.75);
}

TEST_CASE("a rank with no tokens adds no NaN", "[train][device]") {
  expect_weighted(3, {{"tokens", {1, 9, 0}}, {"sums", {5, 9, 0}}}, 1.4);
}

TEST_CASE("a run in which no step has any weight fails", "[train][device]") {
  CHECK_THROWS_WITH(weigh.run(1, {{"tokens", {0, 0}}, {"sums", {0, 0}}}),
                    Catch::Matchers::ContainsSubstring("step 1 is skipped") &&
                        Catch::Matchers::ContainsSubstring("nothing is learned"));
}

/// The loss is the weight times a sample's number, so the gradient is the mean of the step's numbers.
const RankProgram mean_of_step("mean_of_step", [](Group& group, const Json& arguments) {
  Run run(group, quiet({.batch = arguments["batch"].get<int>(),
                        .micro_batch = arguments["micro_batch"].get<int>(),
                        .length = epochs(2),
                        .loader = {.shuffle = false}}));
  OneWeight model(group.device());
  torch::optim::SGD optimizer(model.parameters(), 0.0);
  run.attach("model", model, optimizer);
  Json seen;
  for (auto& step : run.steps(numbers(arguments["size"].get<int>()))) {
    int taken = 0;
    for (auto& batch : step) {
      step.backward_mean((model.weight * batch).mean(), batch.size(0));
      ++taken;
    }
    step.reduce();
    seen["gradients"].push_back(model.weight.grad().item<double>());
    seen["taken"].push_back(taken);
    step.update();
  }
  return seen;
});

TEST_CASE("ranks with no micro-batch join the step with no weight", "[train][device]") {
  int busy = 0;
  for (const auto& rank : mean_of_step.run(4, {{"size", 9}, {"batch", 8}, {"micro_batch", 2}})) {
    CHECK(rank["gradients"] == Json{3.5, 8, 3.5, 8});
    busy += rank["taken"][1].get<int>();
  }
  CHECK(busy == 1);
}

TEST_CASE("a short last step is divided by its true size", "[train]") {
  const auto seen = agreed(mean_of_step.run(1, {{"size", 14}, {"batch", 8}, {"micro_batch", 2}}));
  CHECK(seen["taken"] == Json{4, 3, 4, 3});
  CHECK(seen["gradients"] == Json{3.5, 10.5, 3.5, 10.5});
}

TEST_CASE("micro-batches that do not divide among the ranks leave the batch unchanged", "[train]") {
  std::multiset<int> taken;
  for (const auto& rank : mean_of_step.run(3, {{"size", 16}, {"batch", 16}, {"micro_batch", 2}})) {
    CHECK(rank["gradients"] == Json{7.5, 7.5});
    taken.insert(rank["taken"][0].get<int>());
  }
  CHECK(taken == std::multiset{3, 3, 2});
}

const RankProgram draw_masks("draw_masks", [](Group& group, const Json&) {
  Run run(group, quiet({.seed = 7, .batch = 4, .micro_batch = 1, .length = steps(1)}));
  OneWeight model(group.device());
  torch::optim::SGD optimizer(model.parameters(), 0.0);
  run.attach("model", model, optimizer);
  const auto mask = [&] { return values_of(torch::dropout(torch::ones(256, group.device()), 0.5, true)); };
  Json masks;
  for (auto& step : run.steps()) {
    masks["before"] = mask();
    for (auto& positions : step) masks[std::to_string(positions.first)] = mask();
    masks["after"] = mask();
    step.skip_update();
    step.update();
  }
  return masks;
});

TEST_CASE("a dropout mask belongs to its micro-batch, whichever rank has it", "[train][device]") {
  const auto alone = draw_masks.run(1)[0];
  CHECK(std::set<Json>(alone.begin(), alone.end()).size() == 6);
  for (const int ranks : {2, 4}) {
    std::set<std::string> seen;
    for (const auto& masks : draw_masks.run(ranks)) {
      for (const auto& [name, mask] : masks.items()) {
        CHECK(mask == alone[name]);
        seen.insert(name);
      }
    }
    CHECK(seen.size() == 6);
  }
}

const RankProgram unused_heads("unused_heads", [](Group& group, const Json&) {
  Run run(group,
          quiet({.batch = 2, .micro_batch = 1, .length = steps(4), .reduction = {.bucket_bytes = 64}}));
  torch::nn::Module model;
  const auto add = [&](const char* name) {
    return model.register_parameter(name, torch::ones(40, group.device()));
  };
  auto trunk = add("trunk"), first_only = add("first_only"), never = add("never"), thawed = add("thawed");
  thawed.requires_grad_(false);
  torch::optim::AdamW optimizer(model.parameters(), 0.1);
  run.attach("model", model, optimizer);
  Json seen;
  for (auto& step : run.steps()) {
    thawed.requires_grad_(step.number() > 2);
    for ([[maybe_unused]] auto& positions : step) {
      step.backward_sum((step.micro_batch_index() == 0 ? trunk * first_only * thawed : trunk).sum(), 1);
    }
    step.update();
    seen["thawed"].push_back(thawed[0].item<double>());
  }
  seen["first_only"] = first_only[0].item<double>();
  seen["never"] = never[0].item<double>();
  seen["never has moments"] = optimizer.state().count(never.unsafeGetTensorImpl()) != 0;
  return seen;
});

TEST_CASE("unused and frozen parameters need no flag, and stay untouched", "[train][device]") {
  const auto seen = agreed(unused_heads.run(2));
  CHECK(seen == unused_heads.run(1)[0]);
  CHECK(seen["first_only"] < 0.7);
  CHECK(seen["never"] == 1);
  CHECK(seen["never has moments"] == false);
  CHECK(seen["thawed"][1] == 1);
  CHECK(seen["thawed"][2] < 1);
}

const RankProgram drift("drift", [](Group& group, const Json&) {
  Run run(group, quiet({.batch = 2, .micro_batch = 1, .length = steps(9), .check_replicas_every = 2}));
  auto model = two_layers(group.device());
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);
  try {
    for (auto& step : run.steps()) {
      for ([[maybe_unused]] auto& positions : step) step.backward_sum(model->parameters()[0].sum(), 1);
      step.update();
      if (group.rank() == 1 && step.number() == 3) model->parameters()[2].detach().add_(1e-3);
    }
  } catch (const GroupError& error) {
    return Json{run.progress().steps, error.what()};
  }
  return Json();
});

TEST_CASE("replicas that drift apart are caught, by the name of the parameter", "[train][device]") {
  const auto seen = agreed(drift.run(2));
  CHECK(seen[0] == 4);
  CHECK_THAT(seen[1].get<std::string>(), Says({"2.weight", "rank 1"}));
}

}  // namespace reducer_test
