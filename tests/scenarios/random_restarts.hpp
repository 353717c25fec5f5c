// Programs of several runs, with the state that simulators hold, which are interrupted and started again, at
// times with a wrong option. Each is decided by its seed.
#pragma once

#include <deque>
#include <random>

#include "support/line.hpp"

namespace random_restarts {
using namespace lockstep;
using namespace support;
namespace fs = std::filesystem;

/// Tensors that come to share memory, strides and sizes in every way. The first starts as `common`, which is
/// not saved.
struct Soup {
  std::vector<at::Tensor> tensors;
  std::vector<double> numbers{};
  std::deque<at::Tensor> history{};
  std::mt19937_64 engine;
  std::normal_distribution<double> noise{};
  at::Generator generator;

  Soup(const at::Tensor& common, std::uint64_t seed)
      : tensors{common, torch::rand({3, 4}), torch::rand({1, 4}).expand({3, 4}), torch::rand({4, 3}).t()},
        engine(seed),
        generator(seed_worker(seed, 0)) {
    if (seed % 2 == 0) tensors[2] = tensors[1];
  }

  double stir(const at::Tensor& common) {
    for (int round = 0; round < 3; ++round) change(tensors[engine() % 4], tensors[engine() % 4], common);
    numbers.resize(numbers.size() + engine() % 100, noise(engine));
    double taste = std::accumulate(numbers.begin(), numbers.end(), 0.0) / 100;
    for (const auto& tensor : tensors)
      taste += tensor.mean().item<double>() + 0.01 * static_cast<double>(tensor.stride(0) + tensor.size(0));
    for (const auto& tensor : history) taste += tensor.mean().item<double>();
    return taste + common.sum().item<double>();
  }

  void change(at::Tensor& one, at::Tensor& other, const at::Tensor& common) {
    const bool writable = !one.is_alias_of(common) && one.stride(0) != 0;
    switch (engine() % 12) {
      case 0:
        one = one * 0.5 + torch::rand({4}, generator);
        break;
      case 1:
        one = other;
        break;
      case 2:
        one = other.slice(0, other.size(0) / 2);
        break;
      case 3:
        one = other.slice(0, 0, 1).expand({3, 4});
        break;
      case 4:
        one = one.t().contiguous().t();
        break;
      case 5:
        one = torch::cat({one, other.slice(0, 0, 1)});
        break;
      case 6:
        std::swap(one, other);
        break;
      case 7:
        if (!one.is_same(common)) one.set_data(one + 1);
        break;
      case 8:
        history.push_back(one);
        if (history.size() > 2) history.pop_front();
        break;
      default:
        if (writable) one.mul_(0.5).add_(0.25);
    }
  }

  void fields(auto&& field) {
    field("tensors", tensors);
    field("numbers", numbers);
    field("history", history);
    field("engine", engine);
    field("noise", noise);
    field("generator", generator);
  }
};

/// What a command line gives. A forgotten option is 0. Only a Run sees those from `batch` on.
enum Option {
  seed,
  lr,
  decay,
  schedule,
  clip,
  dropout,
  max_ranks,
  inexact,
  batch,
  data,
  length,
  pass_over,
  option_count
};
using Options = std::array<std::int64_t, option_count>;

struct Start {
  enum End { signal, exception, none };
  int ranks = 1;
  End end = none;
  std::int64_t end_after = 0, save_every = 0;
  bool background = false, shard_optimizer = false;
  int wrong_run = -1;  ///< The run that gets the `wrong` options, once it has a checkpoint.
  Options wrong{};
};

struct Program {
  static constexpr int start_count = 6;

  std::uint64_t key;
  std::uint64_t draws = 0;
  int runs = 1 + static_cast<int>(draw(3));
  bool own_loop = draw(4) == 0;
  bool on_parts = !own_loop && draw(2) == 0;
  Options options{};
  std::vector<Start> starts{start_count};

  Program(std::uint64_t program_key, int most_ranks) : key(program_key) {
    for (auto& value : options) value = draw(3);
    options[inexact] = 0;
    for (auto& start : starts) {
      start = {1 + static_cast<int>(draw(most_ranks)),
               draw(3) == 0 ? Start::exception : Start::signal,
               1 + draw(6),
               1 + draw(4),
               draw(2) == 0,
               draw(2) == 0,
               static_cast<int>(draw(runs + 1)) - 1,
               options};
      const auto option = draw(own_loop ? batch : option_count);
      start.wrong[option] = options[option] != 0 && draw(2) == 0 ? 0 : options[option] + 1;
      // A greater length is another run by right.
      if (option == length) start.wrong[length] = options[length] - 1;
    }
    starts.back().end = Start::none;
    starts.back().wrong_run = -1;
  }

 private:
  std::int64_t draw(std::int64_t count) {
    return static_cast<std::int64_t>(derive_seed(key, Purpose::user, draws++) % count);
  }
};

/// One start. With no `folder`, it is the unbroken reference.
class Job {
 public:
  Job(const Group& group, const Program& program, const Start& start, fs::path folder)
      : group_(group), program_(program), start_(start), folder_(std::move(folder)) {
    set_seed(program.key);
    common_ = torch::rand({3, 4});
    soup_.emplace(common_, program.key);
    model_ = torch::nn::Sequential(torch::nn::Linear(2, 4), dropout_, torch::nn::Linear(4, 1));
    model_->to(group.device());
  }

  std::uint64_t train() {
    for (int index = 0; index < program_.runs; ++index) {
      const auto directory = folder_.empty() ? folder_ : folder_ / std::to_string(index);
      const bool is_wrong =
          index == start_.wrong_run && group_.broadcast(group_.is_main() && newest_checkpoint(directory));
      const auto& options = is_wrong ? start_.wrong : program_.options;
      dropout_->options.p(0.1 * static_cast<double>(options[dropout]));
      torch::optim::Adam optimizer(model_->parameters(),
                                   torch::optim::AdamOptions(0.01 * static_cast<double>(1 + options[lr]))
                                       .weight_decay(0.1 * static_cast<double>(options[decay])));
      const CheckpointOptions checkpoints{
          .directory = directory,
          .every = directory.empty() ? SaveInterval() : steps(start_.save_every),
          .background = start_.background};
      program_.own_loop ? own_loop(options, optimizer, checkpoints) : run(options, optimizer, checkpoints);
    }
    return weights_digest(model_);
  }

 private:
  static LrSchedule schedule_of(const Options& options) {
    return options[schedule] == 0 ? constant() : linear({.warmup = updates(options[schedule])});
  }
  template <class T>
  static std::optional<T> unless_forgotten(std::int64_t value) {
    return value == 0 ? std::nullopt : std::optional(static_cast<T>(value + 2));
  }

  at::Tensor loss(double taste) {
    return (model_->forward(torch::randn({3, 2}).to(group_.device())) - taste).square().mean();
  }

  /// True if this start is interrupted in the step that has just been taken.
  bool after_update(std::int64_t step) {
    if (step == 3) dropout_->options.p(0.35);
    if (++steps_ != start_.end_after) return false;
    if (start_.end == Start::exception) throw InjectedFailure();
    return start_.end == Start::signal;
  }

  void run(const Options& options, torch::optim::Optimizer& optimizer, const CheckpointOptions& checkpoints) {
    RunOptions all{.seed = static_cast<std::uint64_t>(options[seed]),
                   .batch = program_.on_parts ? 1 : 2 + options[batch],
                   .micro_batch = 1,
                   .length = steps(6 + options[length]),
                   .full_determinism = options[inexact] == 0,
                   .checkpoints = checkpoints,
                   .max_ranks = unless_forgotten<int>(options[max_ranks]),
                   .shard_optimizer = start_.shard_optimizer};
    if (options[pass_over] != 0) all.pass_over = {{options[pass_over] + 3, options[pass_over] + 3}};
    Run run(group_, quiet(all));
    run.attach("model", model_, optimizer, schedule_of(options),
               {.max_grad_norm = unless_forgotten<double>(options[clip])});
    run.add("soup", *soup_);
    const auto loop = [&](auto&& steps, const auto& taste_of) {
      for (auto& step : steps) {
        const double taste = soup_->stir(common_);
        for (auto& item : step) step.backward_mean(loss(taste + taste_of(item)), 1);
        step.update();
        if (after_update(step.number()) && group_.rank() + 1 == group_.size()) std::raise(SIGUSR1);
      }
    };
    if (program_.on_parts) {
      loop(run.steps(run.add_parts("parts", 3,
                                   [&](std::int64_t index) { return Soup(common_, program_.key + index); })),
           [&](Soup& soup) { return soup.stir(common_); });
    } else {
      const auto rows = torch::rand({200});
      rows[77] += options[data];
      loop(run.steps(InMemory(rows)), [](const at::Tensor& row) { return row.item<double>(); });
    }
  }

  void own_loop(const Options& options, torch::optim::Optimizer& optimizer, const CheckpointOptions& saving) {
    DataParallel parallel(group_, model_, optimizer,
                          {.full_determinism = options[inexact] == 0,
                           .seed = options[seed],
                           .max_grad_norm = unless_forgotten<double>(options[clip]),
                           .max_ranks = unless_forgotten<int>(options[max_ranks]),
                           .shard_optimizer = start_.shard_optimizer});
    ProcessAwareScheduler scheduler(optimizer, schedule_of(options),
                                    {.layout = group_.layout(), .extent = RunExtent{.updates = 6}});
    Checkpointer checkpoints(group_, saving);
    checkpoints.add("training", model_, optimizer);
    checkpoints.add("scheduler", scheduler);
    checkpoints.add("soup", *soup_);
    for (auto step = checkpoints.resume().value_or(0) + 1; step <= 6; ++step) {
      const double taste = soup_->stir(common_) + torch::rand({}).item<double>();
      for ([[maybe_unused]] const auto index : parallel.begin_step(step - 1, 3))
        parallel.backward_mean(loss(taste), 1);
      parallel.update();
      scheduler.step();
      const bool pauses = after_update(step);
      if (pauses || step == 6 || checkpoints.is_due(step)) checkpoints.save(step);
      if (pauses) throw Interrupted();
    }
  }

  Group group_;
  const Program& program_;
  Start start_;
  fs::path folder_;
  at::Tensor common_;
  std::optional<Soup> soup_;
  torch::nn::Dropout dropout_;
  torch::nn::Sequential model_;
  std::int64_t steps_ = 0;
};

/// The text of every manifest under `folder`.
inline std::string manifests_in(const fs::path& folder) {
  std::set<std::string> texts;
  std::error_code absent;
  for (const auto& entry : fs::recursive_directory_iterator(folder, absent)) {
    if (entry.path().filename() == "manifest.json") texts.insert(read_file(entry.path()));
  }
  return std::accumulate(texts.begin(), texts.end(), std::string());
}

/// Takes one start of each program that wants this many ranks for it. Start -1 is the reference.
inline Json take_starts(Group& group, const Json& arguments) {
  Json results = Json::object();
  for (const std::uint64_t key : arguments["keys"]) {
    const Program program(key, arguments["most_ranks"]);
    const int index = arguments["start"];
    const auto start = index < 0 ? Start() : program.starts[index];
    if (start.ranks != group.size()) continue;
    const auto folder =
        index < 0 ? fs::path() : fs::path(arguments["folder"].get<std::string>()) / std::to_string(key);
    const auto wrong_folder = folder / std::to_string(start.wrong_run);
    const auto before = group.broadcast(group.is_main() ? manifests_in(wrong_folder) : "");
    auto& result = results[std::to_string(key)] = Json::object();
    const auto told = told_by([&] {
      try {
        result["digest"] = Job(group, program, start, folder).train();
      } catch (const OptionError& error) {
        result["refusal"] = group.broadcast(std::string(error.what()));
        result["intact"] = !before.empty() && manifests_in(wrong_folder) == before;
      } catch (const Interrupted&) {
        result["paused"] = true;
      } catch (const InjectedFailure&) {
        result["failed"] = true;
      }
    });
    // Only the warning of idle ranks, and of a max_ranks that does nothing, leave the run as it is.
    std::istringstream lines(group.broadcast(told));
    for (std::string line; std::getline(lines, line);) {
      if (line.starts_with("lockstep: warning") && line.find("max_ranks is") == line.npos)
        result["warning"] = line;
    }
    // The next program stands for a new process.
    auto& state = lockstep::detail::state_of(group);
    state.interrupted = state.must_pause = false;
  }
  return results;
}

/// Every start is refused with its checkpoint intact, or leads to the reference's weights. Returns the
/// refusals.
inline int check_restarts(const RankProgram& starts, std::uint64_t first_key, int count, int most_ranks) {
  const TempDir folder;
  std::vector<std::uint64_t> keys(count);
  std::iota(keys.begin(), keys.end(), first_key);
  const auto take = [&](int start, int ranks) {
    return agreed(starts.run(
        ranks, {{"keys", keys}, {"most_ranks", most_ranks}, {"start", start}, {"folder", folder.path()}}));
  };
  const auto reference = take(-1, 1);
  int refusals = 0;
  for (int start = 0; start < Program::start_count; ++start) {
    for (int ranks = 1; ranks <= most_ranks; ++ranks) {
      const auto results = take(start, ranks);
      for (const auto& each : results.items()) {
        const auto& result = each.value();
        CAPTURE(each.key(), start, result);
        REQUIRE(!result.contains("warning"));
        if (result.contains("refusal")) {
          REQUIRE(result["intact"] == true);
          REQUIRE_THAT(result["refusal"].get<std::string>(), Says({"cannot resume"}));
          ++refusals;
        } else if (result.contains("digest") || start + 1 == Program::start_count) {
          REQUIRE(result == reference[each.key()]);
        }
      }
    }
  }
  return refusals;
}

}  // namespace random_restarts
