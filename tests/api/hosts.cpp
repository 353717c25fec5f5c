#include <lockstep/lockstep.hpp>

namespace hosts_api {

struct Counter {
  std::int64_t count = 0;
  void fields(auto&& field) { field("count", count); }
};

TEST_CASE("api: a host connects, adds parts, and asks for steps", "[api]") {
  using namespace std::chrono_literals;
  const lockstep::BroadcastBytes broadcast = [](std::span<char> /*bytes*/, int /*root*/) {};
  const lockstep::ConnectOptions options{.device = lockstep::DeviceChoice::cpu,
                                         .backend = lockstep::Backend::gloo,
                                         .gpu = std::nullopt,
                                         .timeout = 1min,
                                         .start_timeout = 1min,
                                         .main_first_timeout = lockstep::LaunchOptions().main_first_timeout,
                                         .address = "localhost",
                                         .network_interface = "lo",
                                         .catch_signals = false,
                                         .keep_freed_memory = false,
                                         .exit_on_failure = false};
  lockstep::Connection connection = lockstep::connect(0, 1, broadcast, options);
  lockstep::Run run(connection.group(),
                    {.micro_batch = 1, .length = lockstep::steps(2), .report = {.progress = false}});
  torch::nn::Linear model(1, 1);
  torch::optim::SGD optimizer(model->parameters(), 0.1);
  run.attach("model", model, optimizer);
  Counter calls;
  run.add_per_rank("calls", calls);
  lockstep::Parts<Counter> counters =
      run.add_parts("counters", 3, [](std::int64_t index) { return Counter{index}; });
  lockstep::Steps<lockstep::Parts<Counter>> steps = run.steps(counters);

  const auto train_on_new_data = [&] {
    lockstep::Step<Counter&>* step = steps.next();
    if (step == nullptr) return false;
    for (auto& counter : *step)
      step->backward_mean(model(torch::full({1}, counter.count, torch::kFloat)).square().sum(), 1);
    step->update();
    return steps.end_step();
  };
  CHECK(train_on_new_data());

  auto& step = *steps.next();
  for (auto& counter : step) step.gather("counts", torch::tensor({++counter.count}));
  const lockstep::StepTotals totals = step.totals();
  CHECK((totals.rows.at("counts").sum().item<int>() == 6 && !totals.metrics.contains("counts")));
  for ([[maybe_unused]] auto& counter : step.repeat()) step.backward_mean(model->weight.sum(), 1);
  step.update();
  CHECK(!train_on_new_data());
  CHECK((counters.count() == 3 && counters.size() == 3 && counters.first() == 0 && counters.rank_of(2) == 0 &&
         counters[2].count == 3));
  CHECK(static_cast<int>(lockstep::Purpose::part) == 7);
  connection.close();
}

}  // namespace hosts_api
