// format1/ holds what the first release stored after five steps: every component's state, and a log.
#include "support/training.hpp"

namespace release_states_test {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;

struct CountingModule : OneWeight {
  using OneWeight::OneWeight;

  std::int64_t state() const { return calls; }
  void restore(std::int64_t saved) { calls = saved; }

  std::int64_t calls = 0;
};

struct Indices : torch::data::Dataset<Indices, std::int64_t> {
  std::int64_t get(std::size_t index) override { return static_cast<std::int64_t>(index); }
  std::optional<std::size_t> size() const override { return 90; }
};

/// Takes steps up to `last`, from the directory's checkpoint if it has one. Returns a line for each.
std::vector<std::string> step_all_components(const fs::path& directory, std::int64_t last) {
  set_seed(11);
  DistributedSampler sampler({.size = 90, .layout = {1, 2}, .seed = 3, .batch_size = 4});
  TorchSampler torch_sampler({.size = 90, .seed = 4}, BatchSchedule::parse("0:2 6:4"));
  const auto torch_loader = torch::data::make_data_loader(Indices{}, torch_sampler, 1);
  const auto rows = numbers(90);
  Loader loader(rows, {.seed = 5, .batch = 3});
  IterableDatasetShard shard(values_of(torch::arange(90)), {.batch_size = 2, .layout = {1, 3}});
  RampupBatchManager rampup(RampOptions{.start = 2, .increment = 2, .final_size = 8, .samples = 30});
  LossScaler scaler({.growth_interval = 3});
  CountingModule model(torch::kCPU);
  torch::optim::SGD first(model.parameters(), 1.0), second(model.parameters(), 1.0),
      third(model.parameters(), 1.0);
  ProcessAwareScheduler decay(first, linear({.warmup = samples(6), .end = updates(11)}));
  ProcessAwareScheduler plateau(second, reduce_on_plateau({.factor = 0.5, .patience = 1, .cooldown = 1}));
  ProcessAwareScheduler staircase(third, torch::optim::StepLR(third, 3, 0.5));
  GeneratorState generators;

  Checkpointer checkpointer(Group::single(), {.directory = directory});
  checkpointer.add("sampler", sampler);
  checkpointer.add("torch_sampler", torch_sampler);
  checkpointer.add("loader", loader);
  checkpointer.add("shard", shard);
  checkpointer.add("rampup", rampup);
  checkpointer.add("scaler", scaler);
  checkpointer.add("model", model);
  checkpointer.add("decay", decay);
  checkpointer.add("plateau", plateau);
  checkpointer.add("staircase", staircase);
  checkpointer.add("generators", generators);
  if (checkpointer.resume()) restore_generator_state(generators);

  std::vector<std::string> lines;
  while (rampup.steps() < last) {
    decay.step({.updates = 1, .samples = rampup.batch_size()});
    plateau.report(1);
    staircase.step();
    rampup.update();
    scaler.update(rampup.steps() == 4);
    auto epoch = torch_sampler.epoch_of(*torch_loader);
    lines.push_back(fmt::format(
        "{} {} {} {} {} {} {} {} {} {} {}", sampler.next_batch()->items, *epoch.begin(),
        values_of(*loader.begin()->begin()), shard.next_batch()->items, rampup.batch_size(), scaler.scale(),
        ++model.calls, decay.lr(), plateau.lr(), staircase.lr(), torch::randint(1000, {}).item<int>()));
  }
  generators = generator_state();
  checkpointer.save(last);
  return lines;
}

void write_log(const fs::path& file, std::int64_t steps_done, std::int64_t last) {
  Reporter reporter({.progress = false, .log = file}, steps_done);
  for (auto step = steps_done + 1; step <= last; ++step) {
    reporter.write({.step = step,
                    .samples = 4 * step,
                    .tokens = 32 * step,
                    .global_batch = 4,
                    .lr = 0.125,
                    .loss = 1 / static_cast<double>(step),
                    .metrics = {{"précision \"top 1\"", 0.5}, {"lr", NAN}}});
  }
}

TEST_CASE("component states of format 1 go on as unbroken ones do", "[release]") {
  const TempDir folder;
  fs::copy(source_path("tests/release/format1/states"), folder.path(), fs::copy_options::recursive);
  const auto resumed = step_all_components(folder.path(), 10);
  const auto unbroken = step_all_components({}, 10);
  CHECK(resumed == std::vector(unbroken.begin() + 5, unbroken.end()));
}

TEST_CASE("a log of format 1 goes on as an unbroken one does", "[release]") {
  const TempDir folder;
  fs::copy(source_path("tests/release/format1/log.jsonl"), folder / "resumed");
  write_log(folder / "resumed", 3, 8);
  write_log(folder / "unbroken", 0, 8);
  CHECK(read_file(folder / "resumed") == read_file(folder / "unbroken"));
}

}  // namespace release_states_test
