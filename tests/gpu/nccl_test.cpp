// Programs that Gloo forgives, and on which NCCL would hang.
#include "gpu/layers.hpp"

namespace nccl_test {
using namespace lockstep;
using namespace support;

/// The last rank leaves out its micro-batches from step `job["lazy_from"]` on.
void uneven_pass(Layers& layers, Step<at::Tensor>& step, const Group& group, const Json& job) {
  for (auto& ids : step) {
    if (group.rank() + 1 == group.size() && step.number() >= job.value("lazy_from", 99)) continue;
    step.backward_mean(layers.loss(ids), ids.size(0));
  }
}

const RankProgram calls_before_update("collectives before the update", [](Group& group, const Json& job) {
  Json digests;
  for (const bool calls : {true, false}) {
    Layers layers(group, Layers::options(job));
    const auto held_out = numbers(10);
    for (auto& step : layers.run.steps(numbers(64))) {
      uneven_pass(layers, step, group, job);
      if (calls) {
        torch::cuda::synchronize(group.device().index());  // As the loading of a kernel does.
        const auto ones = torch::ones({5}, group.device());
        group.all_reduce(ones);
        group.broadcast(ones);
        auto evaluation = layers.run.evaluate(held_out);
        for (auto& ids : evaluation) evaluation.add_sum("ids", ids.sum());
        if (group.all_gather(ones).sum().item<int>() != 5 * group.size() * group.size() ||
            evaluation.finish().metrics["ids"] != 45)
          throw std::logic_error("a wrong sum");
      }
      step.update();
    }
    digests.push_back(weights_digest(layers.model));
  }
  return digests;
});

TEST_CASE("collectives may come between a backward and its update, whatever the ranks have sent", "[gpu]") {
  const bool exact = GENERATE(false, true);
  Json job = GENERATE(Json{{"micro_batches", 2}}, Json{{"lazy_from", 1}}, Json{{"lazy_from", 3}});
  job.update({{"exact", exact}, {"timeout_ms", 20'000}});
  CAPTURE(job);
  const auto digests = agreed(calls_before_update.run(3, job));
  CHECK(digests[0] == digests[1]);
}

const RankProgram calls_in_pass("collectives in a pass", [](Group& group, const Json& job) {
  Layers layers(group, Layers::options(job));
  for (auto& step : layers.run.steps(numbers(64))) {
    for (auto& ids : step) {
      if (group.is_main() || step.number() != 3) step.backward_mean(layers.loss(ids), ids.size(0));
      torch::cuda::synchronize(group.device().index());
      group.barrier();
    }
    step.update();
  }
  return Json(layers.run.progress().steps);
});

TEST_CASE("a collective may follow each backward, also where a rank leaves that out", "[gpu]") {
  const Json job{{"exact", GENERATE(false, true)}, {"micro_batches", 2}, {"timeout_ms", 20'000}};
  CHECK(agreed(calls_in_pass.run(2, job)) == 4);
}

const RankProgram breaks("break before the update", [](Group& group, const Json& job) {
  Layers layers(group, Layers::options(job));
  for (auto& step : layers.run.steps(numbers(64))) {
    uneven_pass(layers, step, group, job);
    if (step.number() == 3) break;
    step.update();
  }
  return Json(layers.run.progress().steps);
});

TEST_CASE("a job ends in good order after a break between a backward and its update", "[gpu]") {
  const Json job{{"exact", GENERATE(false, true)}, {"lazy_from", GENERATE(3, 99)}};
  CAPTURE(job);
  CHECK(agreed(breaks.run(2, job, {.time_limit = std::chrono::seconds(60)})) == 2);
}

}  // namespace nccl_test
