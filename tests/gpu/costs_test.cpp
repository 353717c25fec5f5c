// What lockstep adds to a step, as the simulator counts it.
#include <lockstep/checkpoint/detail/safetensors_io.hpp>

#include "gpu/layers.hpp"
#include "gpu/simulator/simulator.hpp"

namespace costs_test {
using namespace lockstep;
using namespace support;

/// Of the last step, beyond the launches of the model's own forward and backward.
const RankProgram step_costs("costs of a step", [](Group& group, const Json& job) {
  auto options = Layers::options(job);
  options.precision = job.value("fp16", false) ? Precision::fp16 : Precision::fp32;
  options.reduction.bucket_bytes = job.value("bucket_bytes", ReductionOptions().bucket_bytes);
  options.loader.workers = job.value("workers", 0);
  Layers layers(group, options, job.value("depth", 3));
  const auto ids_on_device = torch::arange(2.0, group.device());
  auto before = simulator::counts();
  layers.loss(ids_on_device).backward();
  const auto bare = simulator::counts().launches - before.launches;
  layers.optimizer.zero_grad();

  Json costs;
  for (auto& step : layers.run.steps(numbers(256))) {
    before = simulator::counts();
    std::int64_t micro_batches = 0;
    for (auto& ids : step) {
      const auto loss = layers.loss(ids);
      step.backward_mean(loss, job.value("device_weight", false) ? Number(ids[0].sign() + 1) : Number(2));
      ++micro_batches;
    }
    const auto after_pass = simulator::counts();
    step.update();
    const auto after = simulator::counts();
    costs = {{"waits", after.host_waits - before.host_waits},
             {"in pass", after_pass.launches - before.launches - micro_batches * bare},
             {"in update", after.launches - after_pass.launches},
             {"collectives", after.collectives - before.collectives},
             {"early collectives", after_pass.collectives - before.collectives}};
  }
  return costs;
});

TEST_CASE("a step makes the host wait once", "[gpu][simulator]") {
  const auto [ranks, job] = GENERATE(table<int, Json>({{1, {{"device_weight", true}, {"workers", 2}}},
                                                       {2, {{"device_weight", true}, {"fp16", true}}},
                                                       {3, {{"exact", true}, {"micro_batches", 2}}}}));
  for (const auto& costs : step_costs.run(ranks, job)) CHECK(costs["waits"] == 1);
}

TEST_CASE("the launches that lockstep adds do not grow with the tensors", "[gpu][simulator]") {
  const auto [job, in_pass, in_update] = GENERATE(table<Json, int, int>(
      {{Json::object(), 30, 109}, {{{"exact", true}}, 31, 110}, {{{"device_weight", true}}, 60, 113}}));
  const auto with = [&](const Json& change) {
    auto changed = job;
    changed.update(change);
    return step_costs.run(1, changed)[0];
  };
  const auto costs = with(Json::object());
  CHECK(costs["in pass"] == in_pass);
  CHECK(costs["in update"] == in_update);
  CHECK(with({{"depth", 30}}) == costs);
  // Without BatchNorm, the update's do not grow with the micro-batches either.
  CHECK(with({{"depth", 0}})["in update"] == with({{"depth", 0}, {"micro_batches", 32}})["in update"]);
  CHECK(with({{"micro_batches", 32}})["in update"] <= in_update + 19 * (32 - 4));
}

TEST_CASE("buckets start during backward if every rank has one", "[gpu][simulator]") {
  // The gradients fill 8 buckets. On more than two ranks, the exact sum has gathered all but the last again.
  const auto [ranks, micro_batches, exact, early] = GENERATE(
      table<int, int, bool, int>({{2, 2, false, 8}, {2, 2, true, 8}, {4, 4, true, 8 + 7}, {2, 1, false, 0}}));
  for (const auto& costs :
       step_costs.run(ranks, {{"micro_batches", micro_batches}, {"exact", exact}, {"bucket_bytes", 512}}))
    CHECK(costs["early collectives"] == early);
}

TEST_CASE("the exact reduction adds a level of its tree at a time", "[gpu][simulator]") {
  const auto in_update = [](int ranks) {
    const Json job{{"exact", true}, {"micro_batches", ranks}, {"depth", 1}};
    const auto costs = step_costs.run(ranks, job, {.environment = {{"LOCKSTEP_SIMULATED_GPUS", "8"}}})[0];
    CHECK(costs["collectives"] == 5);
    return costs["in update"].get<int>();
  };
  const auto on_four = in_update(4);
  // One level for the gradients, and one for the buffers.
  CHECK(in_update(7) == on_four + 2);
  CHECK(in_update(8) == on_four + 2);
}

TEST_CASE("evaluations share one copy stream, and wait for no batch", "[gpu][simulator]") {
  const auto group = Group::single(device());
  const auto evaluate = [&](std::int64_t samples) {
    const auto dataset = numbers(samples);
    const auto before = simulator::counts();
    Evaluation evaluation(group, {}, dataset, {.micro_batch = 2});
    for (auto& ids : evaluation) {
      evaluation.add_sum("ids", ids.sum());
      evaluation.gather("ids", ids);
      ids.zero_();
    }
    CHECK(evaluation.finish().rows.at("ids").equal(torch::arange(samples, torch::kFloat)));
    const auto after = simulator::counts();
    return std::pair(after.host_waits - before.host_waits, after.streams_taken - before.streams_taken);
  };
  const auto waits = evaluate(4).first;
  CHECK(evaluate(41) == std::pair(waits, std::int64_t{0}));
}

TEST_CASE("pinned copies fill the blocks that larger ones have begun", "[gpu][simulator]") {
  lockstep::detail::PinnedBlocks blocks;
  const auto large = blocks.allocate_like(torch::empty({600}));
  const auto small = blocks.allocate_like(torch::empty({3, 50}, at::kDouble));
  CHECK(large.storage().nbytes() == 4096);
  CHECK(small.is_alias_of(large));
  CHECK(small.const_data_ptr() >= large.const_data_ptr<float>() + 600);
  CHECK_FALSE(blocks.allocate_like(torch::empty({200})).is_alias_of(large));
}

TEST_CASE("a background save waits for the device twice: for its copy, and to learn that it is finite",
          "[gpu][simulator]") {
  const TempDir folder;
  auto model = Layers::make_model(10, device());
  Checkpointer checkpoints(Group::single(device()), {.directory = folder.path(), .background = true});
  checkpoints.add("model", model);
  const auto before = simulator::counts().host_waits;
  checkpoints.save(1);
  CHECK(simulator::counts().host_waits == before + 2);
  checkpoints.wait();
  const auto loaded = Layers::make_model(10, torch::kCPU);
  load_weights(loaded, folder.path());
  CHECK(weights_digest(loaded) == weights_digest(model));
}

}  // namespace costs_test
