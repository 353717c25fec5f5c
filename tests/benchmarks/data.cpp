// Loads batches, with no model: whole epochs of images, or the first batch after a resume.
#include <lockstep/data/in_memory.hpp>
#include <lockstep/data/loader.hpp>
#include <lockstep/plan/step_plan.hpp>

#include <ATen/Parallel.h>
#include <ATen/ops/arange.h>
#include <ATen/ops/rand.h>

#include "pace.hpp"

namespace {

using bench::Json;

/// A unit of work is a shuffled epoch. The labels' sum shows that it held every sample.
void load_epochs(const Json& job, std::int64_t samples, std::int64_t batch) {
  lockstep::InMemory dataset(std::pair(at::rand({samples, 1, 28, 28}), at::arange(samples, at::kLong)));
  lockstep::Loader loader(dataset, {.batch = batch, .loader = {.workers = job.at("workers").get<int>()}});
  bench::Pace pace(job);
  std::int64_t sum = 0;
  do {
    sum = 0;
    for (auto& step : loader) {
      for (auto& [images, labels] : step) sum += labels.sum().item<std::int64_t>();
    }
  } while (pace.advance([&] { return Json{{"check", sum}}; }));
}

/// A unit of work is a new loader's first batch, deep into a shuffled epoch.
void resume(const Json& job, std::int64_t samples, std::int64_t batch) {
  lockstep::InMemory dataset(at::arange(samples, at::kLong));
  const auto saved = lockstep::StepPlan({.dataset_size = samples, .batch = batch}).at(job.at("skip")).before;
  bench::Pace pace(job);
  std::int64_t size = 0;
  do {
    lockstep::Loader loader(dataset, {.batch = batch});
    auto state = loader.state();
    state.progress = saved;
    loader.restore(state);
    auto& step = *loader.begin();
    size = (*step.begin()).size(0);
  } while (pace.advance([&] { return Json{{"check", size}}; }));
}

}  // namespace

int main(int argc, char** argv) {
  const auto job = bench::job_from(argc, argv);
  at::set_num_threads(1);
  (job.at("work") == "loader" ? load_epochs : resume)(job, job.at("samples"), job.at("batch"));
}
