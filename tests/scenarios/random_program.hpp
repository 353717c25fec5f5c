// Programs for the model-based test, each decided by its seed.
#pragma once

#include <lockstep/core/seed.hpp>
#include <lockstep/core/units.hpp>
#include <lockstep/plan/sampling.hpp>
#include <lockstep/plan/step_plan.hpp>
#include <lockstep/train/autocast.hpp>

#include <algorithm>
#include <optional>
#include <set>
#include <string>
#include <vector>

namespace random_program {
using namespace lockstep;

/// What a program does in a step, besides training. It depends only on the step's number.
enum class Event {
  none,
  freeze,
  thaw,
  freeze_before_update,
  thaw_before_update,
  eval_mode,
  train_mode,
  skip,
  skip_next,
  not_finite,
  backward_throws,
  leave_out_first,
  evaluate,
  checkpoint,
  reduce_first,
  count
};

enum class End { none, stop_after, request_stop, save_and_break, just_break, throw_after_update, count };

/// An exception before the update, after which the program goes on.
enum class Mishap { none, in_pass, after_pass, after_pass_then_save, count };

enum class Data { dataset, mixture, parts, count };

/// One start of a program.
struct Start {
  int ranks = 1;
  std::int64_t first_batch = 0, later_batch = 0, dataset_size = 0;
  double lr = 0, weight_decay = 0;
  Amount length;
  std::vector<std::string> allow_changes;
  std::int64_t save_every = 0;
  End end = End::none;
  Mishap mishap = Mishap::none;
  std::int64_t end_after = 0, mishap_after = 0;  ///< Steps of this start.
  int workers = 0;
  bool background = false, shard_optimizer = false;

  static constexpr std::int64_t ramp_samples = 30;
  std::int64_t batch_at(std::int64_t samples) const {
    return samples < ramp_samples ? first_batch : later_batch;
  }
  Mixture mixture() const { return Mixture({{"few", 4, 1}, {"many", dataset_size - 4, 2}}); }
  bool allows(const std::string& name) const { return std::ranges::count(allow_changes, name) > 0; }
};

/// What a start gives: all its numbers in the order in which they came, and the kinds of its warnings.
struct Result {
  bool refused = false;
  std::vector<double> numbers{};
  std::set<std::string> warnings{};
};

struct Program {
  static constexpr int start_count = 4;
  /// Of the second model. One step is too small to show in its bf16 weight.
  static constexpr double second_lr = 0.0013;

  std::uint64_t seed;
  bool compiled;  ///< The model is from Python, and has no gradients in evaluation mode.
  std::uint64_t draws = 0;
  std::int64_t micro_batch = 1 + draw(4);
  std::int64_t warmup = draw(4);
  EpochEnd epoch_end = static_cast<EpochEnd>(draw(3));
  bool shuffle = draw(2) == 0;
  double momentum = draw(2) == 0 ? 0 : 0.5;
  Data data = static_cast<Data>(draw(static_cast<int>(Data::count)));
  std::int64_t parts = 1 + draw(7);
  Precision precision = static_cast<Precision>(draw(3));
  bool two_models = draw(2) == 0;
  std::optional<int> max_ranks;
  std::vector<Start> starts;

  Program(std::uint64_t program_seed, int most_ranks, bool from_python)
      : seed(program_seed), compiled(from_python) {
    if (draw(2) == 0) max_ranks = most_ranks;
    Start start;
    for (int index = 0; index < start_count; ++index) {
      const auto changes = [&] { return index == 0 || draw(4) == 0; };
      if (changes()) std::tie(start.first_batch, start.later_batch) = std::pair{1 + draw(9), 1 + draw(9)};
      if (changes()) start.dataset_size = 9 + draw(24);
      if (changes()) start.lr = 0.02 * static_cast<double>(1 + draw(8));
      if (changes()) start.weight_decay = 0.1 * static_cast<double>(draw(3));
      if (changes())
        start.length =
            std::vector{steps(10 + draw(25)), epochs(2 + draw(5)), samples(50 + draw(100))}[draw(3)];
      if (data == Data::parts) {
        start.first_batch = start.later_batch = start.dataset_size = parts * micro_batch;
        if (start.length.unit == Unit::epochs) start.length = steps(5 * start.length.count);
      }
      start.allow_changes.clear();
      for (const auto* name : {"batch", "dataset size", "sampling", "lr", "weight_decay", "length"}) {
        if (draw(4) > 0) start.allow_changes.emplace_back(name);
      }
      start.ranks = 1 + static_cast<int>(draw(most_ranks));
      start.save_every = 2 + draw(6);
      start.end =
          index + 1 == start_count ? End::none : static_cast<End>(1 + draw(static_cast<int>(End::count) - 1));
      start.end_after = 1 + draw(8);
      start.mishap = static_cast<Mishap>(draw(static_cast<int>(Mishap::count)));
      start.mishap_after = draw(6);
      start.workers = static_cast<int>(draw(2));
      start.background = draw(2) == 0;
      start.shard_optimizer = draw(2) == 0;
      starts.push_back(start);
    }
  }

  Event event(std::int64_t step) const {
    const auto drawn =
        static_cast<Event>(derive_seed(seed, Purpose::user, -step) % static_cast<int>(Event::count));
    return compiled && drawn == Event::eval_mode ? Event::none : drawn;
  }

 private:
  std::int64_t draw(std::int64_t count) {
    return static_cast<std::int64_t>(derive_seed(seed, Purpose::user, draws++) % count);
  }
};

}  // namespace random_program
