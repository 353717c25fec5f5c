// Trains any exported model on the rows of a file. A unit of work is a step.
#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>

#include "pace.hpp"

namespace {

void train(const bench::Json& job, const lockstep::Group& group) {
  const std::int64_t micro_batch = job.at("micro_batch");
  lockstep::Run run(group, {.batch = micro_batch * job.at("micro_batches").get<std::int64_t>(),
                            .micro_batch = micro_batch,
                            .threads = 1,
                            .loader = {.shuffle = false}});
  lockstep::InMemory dataset(lockstep::load_safetensors(job.at("data").get<std::string>()).tensors);
  lockstep::CompiledModel model(job.at("package").get<std::string>(), group.device());
  lockstep::FusedAdamW optimizer(lockstep::weight_decay_groups(
      model.parameters(), torch::optim::AdamWOptions(job.at("lr").get<double>())
                              .weight_decay(job.at("weight_decay").get<double>())));
  run.attach("model", model, optimizer, lockstep::constant(),
             {.max_grad_norm = job.at("max_grad_norm").get<double>()});

  bench::Pace pace(job, group.rank());
  for (auto& step : run.steps(dataset)) {
    for (auto& batch : step) {
      const auto [loss, weight] = model.loss(batch);
      step.backward_mean(loss, weight);
    }
    const auto result = step.update();
    if (!pace.advance([&] { return bench::Json{{"check", result.loss}}; })) break;
  }
}

}  // namespace

int main(int argc, char** argv) {
  const auto job = bench::job_from(argc, argv);
  return lockstep::launch(argc, argv, {.nproc = job.at("ranks"), .device = lockstep::DeviceChoice::cpu},
                          [&](lockstep::Group& group) { train(job, group); });
}
