// One rank draws its indices one by one. A unit of work is a new sampler's whole shuffled epoch.
#include <lockstep/plan/sampler.hpp>

#include "pace.hpp"

int main(int argc, char** argv) {
  const auto job = bench::job_from(argc, argv);
  const lockstep::SamplerOptions options{.size = job.at("samples"),
                                         .layout = {.world_size = job.at("replicas")}};
  bench::Pace pace(job);
  std::int64_t drawn = 0;
  std::int64_t sum = 0;  // Reported, so that the compiler has to compute every index.
  do {
    drawn = sum = 0;
    for (const auto index : lockstep::DistributedSampler(options)) {
      ++drawn;
      sum += index;
    }
  } while (pace.advance([&] { return bench::Json{{"check", drawn}, {"sum", sum}}; }));
}
