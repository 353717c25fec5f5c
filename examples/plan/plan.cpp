// What will my run do? Takes the training examples' flags, and needs no LibTorch and no data:
//   plan --dataset-size 60000 --steps 2000 --batch 256 --rampup 32:32:50000 --micro-batch 16 --nproc 3
#include <lockstep/plan/describe.hpp>
#include <lockstep/plan/memory.hpp>
#include <lockstep/run/number_flags.hpp>

#include <CLI/CLI.hpp>

#include <cstdlib>
#include <map>
#include <string>

namespace {

using namespace lockstep;

/// "200" is updates, "5%" a fraction of the run, and "2:epochs" says its unit.
Amount parse_warmup(const std::string& text) {
  const std::map<std::string, Unit> units{{"", Unit::updates},         {":updates", Unit::updates},
                                          {":samples", Unit::samples}, {":tokens", Unit::tokens},
                                          {":epochs", Unit::epochs},   {"%", Unit::fraction}};
  const auto number = text.substr(0, text.find_first_of(":%"));
  if (const auto unit = units.find(text.substr(number.size())); unit != units.end()) {
    if (unit->second != Unit::fraction) return {unit->second, count_from(number)};
    char* rest = nullptr;
    const double percent = std::strtod(number.c_str(), &rest);
    if (!number.empty() && *rest == '\0') return fraction(percent / 100);
  }
  throw OptionError("--warmup is \"" + text + "\"; write 200, 5%, 4096:samples, 1e6:tokens or 1:epochs");
}

LrSchedule make_schedule(const std::string& name, Amount warmup, double min_factor) {
  if (name == "constant") return constant({.warmup = warmup});
  if (name == "linear") return linear({.warmup = warmup, .min_factor = min_factor});
  if (name == "inverse-sqrt") return inverse_sqrt({.warmup = warmup, .min_factor = min_factor});
  if (name == "wsd") return warmup_stable_decay({.warmup = warmup, .min_factor = min_factor});
  if (name == "one-cycle") return one_cycle({.warmup = warmup});
  return cosine({.warmup = warmup, .min_factor = min_factor});
}

void add_memory_flags(CLI::App& app, MemoryOptions& memory) {
  app.add_option("--parameters", memory.parameters, "Of the model, as in 82M; prints the memory of a rank");
  app.add_flag("--full-determinism", memory.full_determinism, "The same bits on any number of ranks");
  app.add_option("--max-ranks", memory.max_ranks, "The most ranks that the run will use");
  app.add_flag("--shard-optimizer", memory.shard_optimizer, "Each rank keeps a share of AdamW's state");
  app.add_flag("--master-weights", memory.master_weights, "16-bit weights with fp32 copies");
}

void print_memory(MemoryOptions options, const DescribeOptions& run) {
  options.world_size = run.world_size;
  RankMemory most;
  for (const auto& stage : run.plan.batch.stages()) {
    options.micro_batches = (stage.size + *run.micro_batch - 1) / *run.micro_batch;
    if (const auto memory = estimate_memory(options); memory.total() > most.total()) most = memory;
  }
  fmt::print(
      "\nMemory of a rank, besides activations and LibTorch: {} MiB (weights {}, gradients {}, AdamW {})\n",
      most.total() >> 20, most.weights >> 20, most.gradients >> 20, most.optimizer >> 20);
}

/// So that a training command can be pasted whole.
void accept_flags_that_change_no_plan(CLI::App& app) {
  for (const auto* name : {"--seed",
                           "--workers",
                           "--threads",
                           "--device",
                           "--backend",
                           "--timeout",
                           "--precision",
                           "--data",
                           "--checkpoint-dir",
                           "--checkpoint-every",
                           "--stop-after",
                           "--time-limit",
                           "--allow-change",
                           "--log",
                           "--tensorboard",
                           "--export",
                           "--mix",
                           "--restarts",
                           "--fingerprints",
                           "--resume-from",
                           "--pass-over",
                           "--profile",
                           "--profile-steps"}) {
    app.add_option(name)->group("");
  }
  for (const auto* name : {"--recompute", "--checkpoint-in-background"}) app.add_flag(name)->group("");
}

}  // namespace

int main(int argc, char** argv) {
  DescribeOptions run{.micro_batch = 8, .lr = 5e-3};
  std::optional<std::int64_t> step_count;
  std::int64_t epoch_count = 1;
  std::string batch = "0:16 1024:32";
  std::string rampup;
  std::string epoch_end = "short";
  std::string schedule = "cosine";
  std::string warmup = "5%";
  double min_factor = 0.1;
  const std::map<std::string, EpochEnd> epoch_ends{
      {"short", EpochEnd::short_step}, {"drop", EpochEnd::drop}, {"carry", EpochEnd::carry}};

  CLI::App app("Prints what a run will do, without training");
  app.option_defaults()->always_capture_default();
  app.add_option("--dataset-size", run.plan.dataset_size,
                 "Samples in an epoch; without it the data is endless");
  auto* steps_flag = app.add_option("--steps", step_count, "Length of the run");
  app.add_option("--epochs", epoch_count, "Length of the run")->excludes(steps_flag);
  const auto* batch_flag =
      app.add_option("--batch", batch, "Global batch, as 64 or by samples consumed as \"0:16 4096:64\"");
  app.add_option("--rampup", rampup, "START:INCREMENT:SAMPLES, a linear ramp up to --batch");
  app.add_option("--micro-batch", run.micro_batch, "Samples in one forward and backward")->default_str("8");
  app.add_option("--nproc", run.world_size, "Ranks")->check(CLI::PositiveNumber);
  app.add_option("--epoch-end", epoch_end, "The fate of a short last step")->check(CLI::IsMember(epoch_ends));
  app.add_option("--tokens-per-sample", run.tokens_per_sample, "For counts in tokens");
  app.add_option("--lr", run.lr, "Peak learning rate");
  app.add_option("--schedule", schedule, "Of the learning rate")
      ->check(CLI::IsMember({"constant", "linear", "cosine", "inverse-sqrt", "wsd", "one-cycle"}));
  app.add_option("--warmup", warmup, "200 (updates), 5%, 4096:samples, 1e6:tokens or 1:epochs");
  app.add_option("--min-factor", min_factor, "The last rate over the peak");
  MemoryOptions memory;
  add_memory_flags(app, memory);
  accept_flags_that_change_no_plan(app);
  read_numbers_in_decimal(app);
  CLI11_PARSE(app, argc, argv);

  try {
    run.length = step_count ? steps(*step_count) : epochs(epoch_count);
    if (!step_count && !run.plan.dataset_size)
      throw OptionError("the run has no end; give --steps or --dataset-size");
    run.plan.batch = BatchSchedule::parse(batch);
    if (!rampup.empty()) {
      if (!batch_flag->empty() && run.plan.batch.stages().size() > 1)
        throw OptionError("--rampup needs one size in --batch, not " + batch);
      run.plan.batch = BatchSchedule::parse_ramp(rampup, run.plan.batch.largest_size());
    }
    run.plan.epoch_end = epoch_ends.at(epoch_end);
    run.schedule = make_schedule(schedule, parse_warmup(warmup), min_factor);
    fmt::print("{}", describe_run(run));
    if (memory.parameters != 0) print_memory(memory, run);
  } catch (const Error& error) {
    fmt::print(stderr, "plan: {}\n", error.what());
    return 1;
  }
}
