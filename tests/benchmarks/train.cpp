// Trains the GPT of the examples, with Run or with a bare LibTorch loop. A unit of work is a step.
#include <lockstep/lockstep.hpp>
#include <lockstep/python/compiled_model.hpp>

#include "gpt/model.hpp"
#include "pace.hpp"

namespace {

using bench::Json;

struct Training {
  Training(const Json& job, c10::Device on)
      : device(on),
        micro_batch(job.at("micro_batch")),
        micro_batches(job.at("micro_batches")),
        max_grad_norm(job.at("max_grad_norm")),
        windows(lockstep::load_safetensors(job.at("data").get<std::string>()).tensors.at("windows")),
        model(load_model(job, on)),
        compiled(job.contains("package")
                     ? std::make_shared<lockstep::CompiledModel>(job.at("package").get<std::string>(), on)
                     : nullptr),
        optimizer(lockstep::weight_decay_groups(trained()->parameters(),
                                                torch::optim::AdamWOptions(job.at("lr").get<double>())
                                                    .weight_decay(job.at("weight_decay").get<double>()))) {}

  static Gpt load_model(const Json& job, c10::Device device) {
    Gpt model(GptOptions{.context = job.at("context"),
                         .width = job.at("width"),
                         .layers = job.at("layers"),
                         .dropout = 0,
                         .recompute = job.value("recompute", false)});
    if (job.contains("weights")) lockstep::load_weights(model, job.at("weights").get<std::string>());
    model->to(device);
    return model;
  }

  lockstep::ModelRef trained() const { return compiled ? lockstep::ModelRef(compiled) : model; }

  torch::Tensor loss(const torch::Tensor& batch) {
    return compiled ? compiled->loss(batch).mean : model->loss(batch);
  }

  void wait_for_device() const {
    if (device.is_cuda()) torch::cuda::synchronize(device.index());
  }

  c10::Device device;
  std::int64_t micro_batch, micro_batches;
  double max_grad_norm;
  torch::Tensor windows;
  Gpt model;
  std::shared_ptr<lockstep::CompiledModel> compiled;  ///< Takes its place if the job has a package.
  lockstep::FusedAdamW optimizer;
};

void train_with_run(const Json& job, const lockstep::Group& group) {
  const auto checkpoints = job.value("checkpoints", std::string());
  const bool saves = job.value("saves", !checkpoints.empty());
  const std::int64_t micro_batch = job.at("micro_batch");
  lockstep::Run run(
      group, {.batch = micro_batch * job.at("micro_batches").get<std::int64_t>(),
              .micro_batch = micro_batch,
              .full_determinism = job.value("full_determinism", false),
              .threads = 1,
              .checkpoints = {.directory = checkpoints, .background = job.value("background", false)},
              .loader = {.shuffle = false},
              .max_ranks = job.contains("max_ranks") ? std::optional<int>(job["max_ranks"]) : std::nullopt,
              .shard_optimizer = job.value("shard_optimizer", false),
              .fingerprints = job.value("fingerprints", "")});
  Training training(job, group.device());
  lockstep::InMemory dataset(training.windows);
  run.attach("gpt", training.trained(), training.optimizer, lockstep::constant(),
             {.max_grad_norm = training.max_grad_norm});

  bench::Pace pace(job, group.rank());
  bench::Clock::time_point step_ended;
  for (auto& step : run.steps(dataset)) {
    const double pause = bench::seconds_since(step_ended);
    for (auto& windows : step) {
      step.backward_mean(training.loss(windows), windows.size(0) * (windows.size(1) - 1));
    }
    const auto result = step.update();
    // Bursts of two steps then have a save in their middle.
    if (saves && step.number() % 2 == 1) run.checkpoint();
    const auto reply = [&] {
      training.wait_for_device();
      return Json{{"check", result.loss}, {"pause", pause}};
    };
    if (!pace.advance(reply)) break;
    step_ended = bench::Clock::now();
  }
}

/// The least that one process needs for the same updates.
void train_bare(const Json& job, c10::Device device) {
  at::set_num_threads(1);
  Training training(job, device);
  const auto parameters = training.model->parameters();
  const auto windows = training.windows.to(device);
  std::vector<torch::Tensor> gradients(parameters.size()), losses(training.micro_batches);

  bench::Pace pace(job);
  const auto reply = [&] {
    training.wait_for_device();
    return Json{{"check", torch::stack(losses).sum().item<double>()}};
  };
  std::int64_t position = 0;
  do {
    for (auto& kept : losses) {
      const auto loss =
          training.model->loss(windows.narrow(0, position, training.micro_batch)) / training.micro_batches;
      loss.backward();
      kept = loss.detach();
      position = (position + training.micro_batch) % windows.size(0);
    }
    std::ranges::transform(parameters, gradients.begin(), [](const auto& each) { return each.grad(); });
    const auto norm = torch::stack(at::_foreach_norm(gradients)).norm();
    at::_foreach_mul_(gradients, (training.max_grad_norm / (norm + 1e-6)).clamp_max(1));
    training.optimizer.step();
    training.optimizer.zero_grad();
    std::ranges::fill(gradients, torch::Tensor());
  } while (pace.advance(reply));
}

}  // namespace

int main(int argc, char** argv) {
  using lockstep::Backend, lockstep::DeviceChoice;
  const auto job = bench::job_from(argc, argv);
  const lockstep::LaunchOptions options{
      .nproc = job.at("ranks"),
      .device = job.at("device") == "cuda" ? DeviceChoice::cuda : DeviceChoice::cpu,
      .backend = job.at("backend") == "nccl" ? Backend::nccl : Backend::gloo};
  return lockstep::launch(argc, argv, options, [&](lockstep::Group& group) {
    job.at("work") == "bare" ? train_bare(job, group.device()) : train_with_run(job, group);
  });
}
