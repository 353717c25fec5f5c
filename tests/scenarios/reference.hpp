// What a random program must give: one process, plain doubles, and none of the library but its orders.
#pragma once

#include <lockstep/plan/permutation.hpp>

#include <c10/util/BFloat16.h>

#include <cmath>
#include <optional>

#include "scenarios/random_program.hpp"

namespace random_program {

class Reference {
 public:
  explicit Reference(Program program) : program_(std::move(program)) {}

  Result run(const Start& start) {
    result_ = {};
    start_ = start;
    if (!resume()) return {.refused = true};
    const auto first = now_.at.steps;
    while (!reached(now_.at)) {
      if (start.mishap != Mishap::none && now_.at.steps - first == start.mishap_after) {
        if (program_.data == Data::parts) return outcome();
        if (start.mishap == Mishap::after_pass_then_save) save();
      }
      take_step();
      const auto end = now_.at.steps - first == start.end_after ? start.end : End::none;
      const bool requested = program_.event(now_.at.steps) == Event::checkpoint;
      if (end == End::throw_after_update) {
        if (requested) result_.warnings.insert("is not saved");
        return outcome();
      }
      const bool periodic = now_.at.steps % start.save_every == 0;
      if (requested || periodic || end != End::none) save();
      if (end == End::just_break || end == End::save_and_break) return outcome();
      if (end != End::none) break;
    }
    if (now_.at.steps > first) save();
    if (now_.at.steps > first && reached(now_.at) && now_.updates == 0)
      result_.warnings.insert("ever applied");
    return outcome();
  }

 private:
  struct Place {
    std::int64_t steps = 0, samples = 0, epoch = 0, offset = 0;
  };

  struct Weight {
    double value = 0;
    std::optional<double> momentum{};
  };

  struct State {
    Start options;
    Place at, replanned_at;
    Weight slope{0.5}, bias{-0.25};
    double seen = 0, first = 0, by_hand = 0;
    bool frozen = false, training = true, skip_next = false;
    std::int64_t updates = 0, samples_applied = 0, samples_in_warmup = 0;
    std::vector<double> parts{};
    float master = 1;  ///< Of the second model.
  };

  void save() { saved_ = now_; }

  bool resume() {
    now_ = saved_.value_or(State{.options = start_, .at = {}, .replanned_at = {}});
    while (std::ssize(now_.parts) < program_.parts)
      now_.parts.push_back(static_cast<double>(now_.parts.size()) / 8);
    const auto old = std::exchange(now_.options, start_);
    const bool other_batch = old.first_batch != start_.first_batch || old.later_batch != start_.later_batch;
    const bool other_size = old.dataset_size != start_.dataset_size;
    if ((other_batch && !start_.allows("batch")) || (other_size && !start_.allows("dataset size")))
      return false;
    if (other_size && program_.data == Data::mixture && !start_.allows("sampling")) return false;
    for (const auto& [name, option] : {std::pair{"lr", &Start::lr}, {"weight_decay", &Start::weight_decay}}) {
      if (old.*option != start_.*option && !start_.allows(name)) return false;
    }
    if (is_shorter(start_.length, old.length) && !start_.allows("length")) return false;
    if (other_batch || other_size) now_.replanned_at = now_.at = settled(now_.at);
    return true;
  }

  /// At the next epoch, if this one has no step left.
  Place settled(Place place) const {
    const auto least = program_.epoch_end == EpochEnd::drop ? start_.batch_at(place.samples) : 1;
    return place.offset + least <= start_.dataset_size
               ? place
               : Place{place.steps, place.samples, place.epoch + 1, 0};
  }

  std::vector<double> advance(Place& place) const {
    auto size = start_.batch_at(place.samples);
    if (program_.epoch_end == EpochEnd::short_step) size = std::min(size, start_.dataset_size - place.offset);
    std::vector<double> inputs;
    for (std::int64_t i = 0; i < size; ++i) {
      std::int64_t index = place.offset;
      const Permutation order(start_.dataset_size, derive_seed(program_.seed, Purpose::shuffle, place.epoch));
      if (program_.shuffle) order.fill(place.offset, {&index, 1});
      if (program_.data == Data::mixture)
        index = start_.mixture().at(place.samples + i, program_.seed, program_.shuffle);
      inputs.push_back(static_cast<double>(index) / 32);
      if (++place.offset == start_.dataset_size) place = {place.steps, place.samples, place.epoch + 1, 0};
    }
    place = settled({place.steps + 1, place.samples + size, place.epoch, place.offset});
    return inputs;
  }

  bool is_shorter(Amount length, Amount other) const {
    const auto steps_in = [&](Amount amount) {
      Place place;
      while (!reached(place, amount)) advance(place);
      return place.steps;
    };
    return length.unit == other.unit ? length.count < other.count : steps_in(length) < steps_in(other);
  }

  bool reached(const Place& place) const { return reached(place, start_.length); }

  static bool reached(const Place& place, Amount length) {
    const auto unit = length.unit;
    return (unit == Unit::steps    ? place.steps
            : unit == Unit::epochs ? place.epoch
                                   : place.samples) >= length.count;
  }

  double rate() const {
    const auto share = [](std::int64_t part, std::int64_t whole) {
      return static_cast<double>(part) / static_cast<double>(whole);
    };
    if (now_.updates < program_.warmup)
      return now_.options.lr * (1 + share(now_.updates, program_.warmup)) / 2;
    auto end = now_.replanned_at;
    while (!reached(end)) advance(end);
    const auto unit = start_.length.unit;
    if (unit == Unit::samples) end.samples = start_.length.count;
    const bool by_samples =
        now_.replanned_at.steps > 0 ? unit != Unit::steps : unit == Unit::samples && program_.warmup == 0;
    return now_.options.lr *
           (by_samples ? share(end.samples - now_.samples_applied, end.samples - now_.samples_in_warmup)
                       : share(end.steps - now_.updates, end.steps - program_.warmup));
  }

  double error_at(double input, bool training) const {
    return now_.slope.value * input * (training ? 1 : 0.5) + now_.bias.value + 0.01 * now_.first -
           (1 - input);
  }

  void descend(Weight& weight, double gradient, double lr) const {
    gradient += now_.options.weight_decay * weight.value;
    weight.momentum = gradient + program_.momentum * weight.momentum.value_or(0);
    weight.value -= lr * *weight.momentum;
  }

  /// A part gives its level plus small offsets, and then moves.
  std::vector<double> roll_out(bool without_first) {
    std::vector<double> inputs;
    for (std::size_t part = without_first ? 1 : 0; part < now_.parts.size(); ++part) {
      for (std::int64_t i = 0; i < program_.micro_batch; ++i)
        inputs.push_back(now_.parts[part] + static_cast<double>(i) / 32);
      now_.parts[part] = 1 - 0.9 * now_.parts[part];
    }
    return inputs;
  }

  /// The sizes of a step's micro-batches.
  std::vector<std::int64_t> cut(std::int64_t size) const {
    const auto most = program_.micro_batch;
    std::vector<std::int64_t> sizes(size / most, most);
    if (size % most > 0) sizes.push_back(size % most);
    return sizes;
  }

  void take_step() {
    const auto event = program_.event(now_.at.steps + 1);
    const auto lr = rate();
    auto inputs = advance(now_.at);
    const auto size = std::ssize(inputs);
    if (event == Event::freeze || event == Event::thaw) now_.frozen = event == Event::freeze;
    if (event == Event::eval_mode || event == Event::train_mode) now_.training = event == Event::train_mode;
    auto sizes = cut(program_.data == Data::parts ? program_.parts * program_.micro_batch : size);
    if (event == Event::leave_out_first) {
      inputs.erase(inputs.begin(), inputs.begin() + std::min(sizes.front(), size));
      sizes.erase(sizes.begin());
    }
    if (program_.data == Data::parts) inputs = roll_out(event == Event::leave_out_first);

    const bool requested = std::exchange(now_.skip_next, event == Event::skip_next) || event == Event::skip;
    if (inputs.empty() && !requested) result_.warnings.insert("no backward had any weight");
    if (event == Event::not_finite) result_.warnings.insert("its loss is");
    if (event == Event::backward_throws && !requested) result_.warnings.insert("a backward threw");
    const bool applied =
        !inputs.empty() && !requested && event != Event::not_finite && event != Event::backward_throws;
    result_.numbers.insert(result_.numbers.end(),
                           {static_cast<double>(now_.at.steps), lr, applied ? 1.0 : 0.0});
    now_.by_hand += 0.1;

    if (applied) {
      double slope_gradient = 0, bias_gradient = 0;
      for (const double input : inputs) {
        const auto gradient = 2 * error_at(input, now_.training) / static_cast<double>(inputs.size());
        slope_gradient += gradient * input * (now_.training ? 1 : 0.5);
        bias_gradient += gradient;
        now_.seen += input;
      }
      if (!now_.frozen) descend(now_.slope, slope_gradient, lr);
      descend(now_.bias, bias_gradient, lr);
      now_.first /= 2;
      for (std::size_t start = 0; const auto count : sizes)
        now_.first += inputs[std::exchange(start, start + count)] * static_cast<double>(count) /
                      static_cast<double>(inputs.size());
      now_.samples_applied += size;
      if (now_.updates++ < program_.warmup) now_.samples_in_warmup = now_.samples_applied;
    }
    if (event == Event::freeze_before_update || event == Event::thaw_before_update)
      now_.frozen = event == Event::freeze_before_update;
    if (program_.two_models) {
      now_.master -= static_cast<float>(Program::second_lr);
      result_.numbers.push_back(c10::BFloat16(now_.master));
    }
    if (event != Event::evaluate) return;
    double loss = 0;
    for (int index = 0; index < 7; ++index) loss += std::pow(error_at(index / 32.0, false), 2) / 7;
    result_.numbers.push_back(loss);
  }

  Result outcome() {
    result_.numbers.insert(result_.numbers.end(),
                           {now_.slope.value, now_.bias.value, now_.seen, now_.first, now_.by_hand});
    return result_;
  }

  Program program_;
  Start start_;
  State now_;
  std::optional<State> saved_;
  Result result_;
};

}  // namespace random_program
