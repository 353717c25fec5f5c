#include <catch2/catch_get_random_seed.hpp>

#include "run/reference.hpp"
#include "run/toy.hpp"

namespace random_program {
using namespace support;

struct Line : torch::nn::Module {
  explicit Line(c10::Device device) { to(device); }

  at::Tensor loss(const at::Tensor& inputs) {
    const auto error = slope * inputs * (is_training() ? 1 : 0.5) + bias + 0.01 * first - (1 - inputs);
    seen += inputs.sum();
    first.div_(2).add_(inputs[0]);
    return error.square().mean();
  }

  at::Tensor slope = register_parameter("slope", torch::full({}, 0.5, torch::kDouble));
  at::Tensor bias = register_parameter("bias", torch::full({}, -0.25, torch::kDouble));
  at::Tensor seen = register_buffer("seen", torch::zeros({}, torch::kDouble));
  at::Tensor first = register_buffer("first", torch::zeros({}, torch::kDouble));
  at::Tensor by_hand = register_buffer("by_hand", torch::zeros({}, torch::kDouble));
};

/// One start of a program, on the library.
class Job {
 public:
  Job(const Group& group, const Program& program, const Start& start, const std::filesystem::path& directory)
      : group_(group),
        program_(program),
        start_(start),
        model_(group.device()),
        optimizer_(
            model_.parameters(),
            torch::optim::SGDOptions(start.lr).momentum(program.momentum).weight_decay(start.weight_decay)) {
    first_ =
        group.broadcast(group.is_main() ? newest_checkpoint(directory).value_or(CheckpointInfo()).step : 0);
    RunOptions options{.seed = program.seed,
                       .batch = BatchSchedule::thresholds(
                           {{0, start.first_batch}, {Start::ramp_samples, start.later_batch}}),
                       .micro_batch = program.micro_batch,
                       .length = start.length,
                       .epoch_end = program.epoch_end,
                       .full_determinism = true,
                       .checkpoints = {.directory = directory,
                                       .every = steps(start.save_every),
                                       .background = start.background,
                                       .allow_changes = start.allow_changes},
                       .loader = {.workers = start.workers, .shuffle = program.shuffle}};
    if (start.end == End::stop_after) options.stop.after_steps = first_ + start.end_after;
    run_.emplace(group, quiet(options));
    run_->attach("line", ModelRef(model_, {.summed = {"seen"}}), optimizer_,
                 linear({.warmup = updates(program.warmup), .warmup_from = 0.5}));
  }

  std::vector<double> train() {
    while (error_of<InjectedFailure>([&] { loop(); }) != "no error") {
      if (run_->progress().steps + 1 == updated_) {
        if (error_of<UsageError>([&] { run_->checkpoint(); }) == "no error") numbers_.push_back(-1);
        break;
      }
      if (start_.mishap == Mishap::after_pass_then_save) run_->checkpoint();
    }
    for (const auto& tensor : {model_.slope, model_.bias, model_.seen, model_.first, model_.by_hand})
      numbers_.push_back(tensor.item<double>());
    return numbers_;
  }

 private:
  static InMemory<at::Tensor> inputs(std::int64_t size) {
    return InMemory(torch::arange(size, torch::kDouble) / 32);
  }

  void loop() {
    for (auto& step : run_->steps(inputs(start_.dataset_size))) {
      const auto event = program_.event(step.number());
      const auto end = step.number() - first_ == start_.end_after ? start_.end : End::none;
      const bool last_rank = group_.rank() + 1 == group_.size();
      if (event == Event::freeze || event == Event::thaw)
        model_.slope.set_requires_grad(event == Event::thaw);
      if (event == Event::eval_mode || event == Event::train_mode) model_.train(event == Event::train_mode);
      if (event == Event::skip && last_rank) step.skip_update();

      const bool mishap = start_.mishap != Mishap::none &&
                          step.number() - first_ == start_.mishap_after + 1 &&
                          !std::exchange(had_mishap_, true);
      pass(step, event, mishap && start_.mishap == Mishap::in_pass);
      if (mishap) throw InjectedFailure();

      if (event == Event::freeze_before_update || event == Event::thaw_before_update)
        model_.slope.set_requires_grad(event == Event::thaw_before_update);
      if (end == End::request_stop && last_rank) run_->request_stop();
      model_.by_hand += 0.1;
      if (event == Event::reduce_first) step.reduce();
      const auto result = step.update();
      updated_ = step.number();
      numbers_.insert(numbers_.end(),
                      {static_cast<double>(step.number()), result.lr, result.applied() ? 1.0 : 0.0});

      if (event == Event::skip_next && last_rank) step.skip_update();
      if (event == Event::evaluate) evaluate();
      if (event == Event::checkpoint || end == End::save_and_break) run_->checkpoint();
      if (end == End::throw_after_update) throw InjectedFailure();
      if (end == End::save_and_break || end == End::just_break) break;
    }
  }

  void pass(Step<at::Tensor>& step, Event event, bool throws) {
    for (auto& batch : step) {
      const bool last = step.micro_batch_index() + 1 == step.micro_batches();
      if (event == Event::leave_out_first && step.micro_batch_index() == 0) continue;
      const auto loss = model_.loss(batch) * (event == Event::not_finite && last ? NAN : 1);
      if (throws && last) throw InjectedFailure();
      if (event == Event::backward_throws && last) fail_in_backward(loss);
      ignoring_failure([&] { step.backward_mean(loss, batch.size(0)); });
    }
  }

  void evaluate() {
    const auto held_out = inputs(7);
    auto evaluation = run_->evaluate(held_out);
    for (auto& batch : evaluation) evaluation.add_mean("loss", model_.loss(batch), batch.size(0));
    numbers_.push_back(evaluation.finish().metrics["loss"]);
  }

  Group group_;
  const Program& program_;
  const Start& start_;
  Line model_;
  torch::optim::SGD optimizer_;
  std::optional<Run> run_;
  std::int64_t first_ = 0;
  std::int64_t updated_ = -1;
  bool had_mishap_ = false;
  std::vector<double> numbers_;
};

/// A warning of no known kind stands for itself.
std::set<std::string> kinds_of_warnings(const std::string& told) {
  std::set<std::string> kinds;
  std::istringstream lines(told);
  for (std::string line; std::getline(lines, line);) {
    if (!line.starts_with("lockstep: warning")) continue;
    for (const auto* kind : {"name 'lr'", "name 'weight_decay'", "no backward had any weight", "its loss is",
                             "a backward threw", "is not saved", "ever applied"}) {
      if (line.find(kind) != std::string::npos) line = kind;
    }
    kinds.insert(line);
  }
  return kinds;
}

/// Takes one start of each program that wants this many ranks for it or, if `alone`, of every program.
const RankProgram take_starts("random programs", [](Group& group, const Json& arguments) {
  Json results = Json::object();
  for (const std::uint64_t seed : arguments["seeds"]) {
    const Program program(seed, arguments["most_ranks"]);
    const auto& start = program.starts[arguments["start"]];
    const bool alone = arguments["alone"];
    if (!alone && start.ranks != group.size()) continue;
    auto& result = results[std::to_string(seed)];
    const auto directory = fmt::format("{}/{}-{}", arguments["folder"].get<std::string>(), seed, alone);
    const auto told = told_by([&] {
      const auto error =
          error_of<OptionError>([&] { result["numbers"] = Job(group, program, start, directory).train(); });
      result["refused"] = error.find("allow_changes") != std::string::npos;
    });
    result["warnings"] = group.broadcast(Json(kinds_of_warnings(told)).dump());
  }
  return results;
});

void check_programs(std::uint64_t first_seed, int count, int most_ranks) {
  const TempDir folder;
  std::vector<std::uint64_t> seeds(count);
  std::iota(seeds.begin(), seeds.end(), first_seed);
  std::vector<Reference> references;
  references.reserve(count);
  for (const auto seed : seeds) references.emplace_back(Program(seed, most_ranks));

  for (int start = 0; start < Program::start_count; ++start) {
    const auto run_on = [&](int ranks, bool alone) {
      return agreed(take_starts.run(ranks, {{"seeds", seeds},
                                            {"most_ranks", most_ranks},
                                            {"start", start},
                                            {"alone", alone},
                                            {"folder", folder.path()}}));
    };
    const auto alone = run_on(1, true);
    Json spread = Json::object();
    for (int ranks = 1; ranks <= most_ranks; ++ranks) spread.update(run_on(ranks, false));

    for (const auto seed : seeds) {
      const auto& result = spread.at(std::to_string(seed));
      const auto expected = references[seed - first_seed].run(Program(seed, most_ranks).starts[start]);
      const auto numbers = result.value("numbers", std::vector<double>());
      CAPTURE(seed, start, numbers, expected.numbers);
      REQUIRE(result == alone.at(std::to_string(seed)));
      REQUIRE(result["refused"] == expected.refused);
      REQUIRE(result["warnings"] == Json(expected.warnings).dump());
      REQUIRE(std::ranges::equal(numbers, expected.numbers,
                                 [](double a, double b) { return std::abs(a - b) < 1e-9; }));
    }
  }
}

TEST_CASE("random programs do what a plain reference does, with the same bits on any layout",
          "[run][device]") {
  check_programs(1, 30, 3);
}

TEST_CASE("many more random programs do what a plain reference does", "[.][programs]") {
  for (std::uint64_t round = 0; round < 5; ++round)
    check_programs(std::uint64_t{Catch::getSeed()} * 1000 + round * 200, 200, 5);
}

}  // namespace random_program
