#include "gpu/streams.hpp"
#include "support/training.hpp"

namespace gpu_data_test {
using namespace lockstep;
using namespace support;

/// Makes its items on the device, from a tensor that is there.
struct DeviceStream {
  at::Tensor offset;
  int done = 0;
  std::optional<at::Tensor> next() { return done < 8 ? std::optional(offset + done++) : std::nullopt; }
};

/// The sum of all items, while the loop raises the offset by `rise` after each step.
double total_of_stream(const Group& group, int workers, double rise) {
  DeviceStream stream{torch::zeros({}, group.device())};
  Loader loader(stream, {.batch = 4, .micro_batch = 2, .loader = {.workers = workers}}, group);
  const auto total = torch::zeros({}, group.device());
  for (auto& step : loader) {
    for (auto& items : step) total.add_(items.sum());
    if (rise != 0) stream.offset += rise;
  }
  return total.item<double>();
}

TEST_CASE("a stream may make its items on the device", "[gpu][one-gpu]") {
  CHECK(total_of_stream(Group::single(device()), GENERATE(0, 2), 0) == 28);
}

TEST_CASE("with no workers, a load sees what the loop has written on the device", "[gpu]") {
  const auto table = torch::zeros({8}, device());
  const InMemory dataset(table);
  Loader loader(dataset, {.batch = 4}, Group::single(device()));
  const auto total = torch::zeros({}, device());
  for (auto& step : loader) {
    for (auto& rows : step) total.add_(rows.sum());
    table.add_(1);
  }
  CHECK(total.item<double>() == 4);
}

struct SparseRows {
  std::int64_t size() const { return 4; }
  at::Tensor get_batch(std::span<const std::int64_t> indices) const {
    return torch::eye(std::ssize(indices)).to_sparse();
  }
};

TEST_CASE("a batch may hold a sparse tensor", "[gpu]") {
  const SparseRows dataset;
  Loader loader(dataset, {.batch = 2, .loader = {.workers = GENERATE(0, 2)}}, Group::single(device()));
  const auto total = torch::zeros({}, device());
  for (auto& step : loader) {
    for (auto& rows : step) total.add_(rows.to_dense().sum());
  }
  CHECK(total.item<double>() == 4);
}

const RankProgram drops_batches("dropped batches", [](Group& group, const Json&) {
  const auto dataset = numbers(4000);
  Loader loader(dataset, {.batch = 40, .micro_batch = 1, .loader = {.workers = 2}}, group);
  std::int64_t steps = 0;
  for ([[maybe_unused]] auto& step : loader) ++steps;
  const auto total = total_of_stream(group, 2, 0);
  const bool stray = group.device().index() != 0 && at::detail::getCUDAHooks().hasPrimaryContext(0);
  return Json{steps, group.all_reduce(total), stray};
});

TEST_CASE("a rank's workers make no context on another GPU", "[gpu]") {
  CHECK(agreed(drops_batches.run(2)) == Json{100, 28, false});
}

}  // namespace gpu_data_test
