// Does not compile. Each mistake must get its sentence.
#include <lockstep/lockstep.hpp>

#include <torch/data.h>

#include <unordered_map>

void make_mistakes(lockstep::Run& run, torch::optim::SGD& optimizer) {
  auto tensor = torch::ones(4);
  auto loader = torch::data::make_data_loader(torch::data::datasets::TensorDataset(tensor), 2);
  auto pair = std::pair(tensor, tensor);
  std::unordered_map<int, int> counts;
  const int limit = 0;
  (void)run.steps(*loader);
  (void)run.steps(tensor);
  (void)run.evaluate(pair);
  run.add("counts", counts);
  run.add("limit", limit);
  run.add("optimizer", optimizer);
}
