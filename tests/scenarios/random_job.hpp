#pragma once

#include "scenarios/random_program.hpp"
#include "support/training.hpp"

namespace random_program {
using namespace support;

/// The first model: a module with the weights that Reference has, and the loss of a micro-batch.
template <class T>
concept LineModel = std::derived_from<T, torch::nn::Module> && requires(T line, at::Tensor inputs) {
  { line.mean_loss(inputs) } -> std::same_as<at::Tensor>;
};

/// One start of a program, on the library.
template <LineModel Line>
class Job {
 public:
  Job(const Group& group, const Program& program, const Start& start, const std::filesystem::path& directory)
      : group_(group),
        program_(program),
        start_(start),
        model_(group.device()),
        optimizer_(
            model_.parameters(),
            torch::optim::SGDOptions(start.lr).momentum(program.momentum).weight_decay(start.weight_decay)),
        second_(group.device()),
        second_optimizer_(second_.parameters(), Program::second_lr) {
    first_ =
        group.broadcast(group.is_main() ? newest_checkpoint(directory).value_or(CheckpointInfo()).step : 0);
    RunOptions options{.seed = program.seed,
                       .batch = BatchSchedule::thresholds(
                           {{0, start.first_batch}, {Start::ramp_samples, start.later_batch}}),
                       .micro_batch = program.micro_batch,
                       .length = start.length,
                       .epoch_end = program.epoch_end,
                       .precision = program.precision,
                       .full_determinism = true,
                       .checkpoints = {.directory = directory,
                                       .every = steps(start.save_every),
                                       .background = start.background,
                                       .allow_changes = start.allow_changes},
                       .loader = {.workers = start.workers, .shuffle = program.shuffle},
                       .max_ranks = program.max_ranks,
                       .shard_optimizer = start.shard_optimizer};
    if (program.data == Data::mixture) options.loader.sampling = start.mixture();
    if (program.data == Data::parts) options.batch = RunOptions().batch;
    if (start.end == End::stop_after) options.stop.after_steps = first_ + start.end_after;
    run_.emplace(group, quiet(options));
    // The loss scale starts high enough to outlast a program's non-finite steps.
    trainee_ = run_->attach("line", ModelRef(model_, {.summed = {"seen"}}), optimizer_,
                            linear({.warmup = updates(program.warmup), .warmup_from = 0.5}),
                            {.loss_scaler = {.initial_scale = 0x1p40}});
    if (program.two_models) {
      second_.to(at::kBFloat16);
      second_trainee_ =
          run_->attach("second", second_, second_optimizer_, constant(), {.master_weights = true});
    }
    if (program.data == Data::parts)
      parts_ = run_->add_parts("levels", program.parts,
                               [](std::int64_t index) { return static_cast<double>(index) / 8; });
  }

  std::vector<double> train() {
    const auto go_on = [&] {
      parts_ ? loop(run_->steps(*parts_)) : loop(run_->steps(inputs(start_.dataset_size)));
    };
    while (error_of<InjectedFailure>(go_on) != "no error") {
      if (parts_ || run_->progress().steps + 1 == updated_) {
        if (error_of<UsageError>([&] { run_->checkpoint(); }) == "no error") numbers_.push_back(-1);
        break;
      }
      if (start_.mishap == Mishap::after_pass_then_save) run_->checkpoint();
    }
    for (const auto* name : {"slope", "bias", "seen", "first", "by_hand"})
      numbers_.push_back(weight(name).template item<double>());
    return numbers_;
  }

 private:
  static InMemory<at::Tensor> inputs(std::int64_t size) {
    return InMemory(torch::arange(size, torch::kDouble) / 32);
  }

  at::Tensor weight(const std::string& name) const {
    const auto parameters = model_.named_parameters();
    return parameters.contains(name) ? parameters[name] : model_.named_buffers()[name];
  }

  static at::Tensor inputs_of(const at::Tensor& batch) { return batch; }
  at::Tensor inputs_of(double& level) const {
    const auto offsets = torch::arange(program_.micro_batch, torch::kDouble).to(group_.device()) / 32;
    return std::exchange(level, 1 - 0.9 * level) + offsets;
  }

  void loop(auto&& steps) {
    for (auto& step : steps) {
      const auto event = program_.event(step.number());
      const auto end = step.number() - first_ == start_.end_after ? start_.end : End::none;
      const bool last_rank = group_.rank() + 1 == group_.size();
      if (event == Event::freeze || event == Event::thaw)
        weight("slope").set_requires_grad(event == Event::thaw);
      if (event == Event::eval_mode || event == Event::train_mode) model_.train(event == Event::train_mode);
      if (event == Event::skip && last_rank) step.skip_update();

      const bool mishap = start_.mishap != Mishap::none &&
                          step.number() - first_ == start_.mishap_after + 1 &&
                          !std::exchange(had_mishap_, true);
      pass(step, event, mishap && start_.mishap == Mishap::in_pass);
      if (mishap) throw InjectedFailure();

      if (event == Event::freeze_before_update || event == Event::thaw_before_update)
        weight("slope").set_requires_grad(event == Event::thaw_before_update);
      if (end == End::request_stop && last_rank) run_->request_stop();
      weight("by_hand").add_(0.1);
      if (event == Event::reduce_first) step.reduce(*trainee_);
      const auto result = step.update(*trainee_);
      updated_ = step.number();
      numbers_.insert(numbers_.end(),
                      {static_cast<double>(step.number()), result.lr, result.applied() ? 1.0 : 0.0});
      if (second_trainee_) train_second(step);

      if (event == Event::skip_next && last_rank) step.skip_update();
      if (event == Event::evaluate) evaluate();
      if (event == Event::checkpoint || end == End::save_and_break) run_->checkpoint();
      if (end == End::throw_after_update) throw InjectedFailure();
      if (end == End::save_and_break || end == End::just_break) break;
    }
  }

  void pass(auto& step, Event event, bool throws) {
    for (auto& item : step) {
      const bool last = step.micro_batch_index() + 1 == step.micro_batches();
      if (event == Event::leave_out_first && step.micro_batch_index() == 0) continue;
      const at::Tensor batch = inputs_of(item);
      const auto loss = model_.mean_loss(batch) * (event == Event::not_finite && last ? NAN : 1);
      if (throws && last) throw InjectedFailure();
      if (event == Event::backward_throws && last) fail_in_backward(loss);
      ignoring_failure([&] { step.backward_mean(*trainee_, loss, batch.size(0)); });
    }
  }

  void train_second(auto& step) {
    for ([[maybe_unused]] auto& item : step)
      step.backward_mean(*second_trainee_, second_.weight.to(at::kFloat), 1);
    step.update(*second_trainee_);
    numbers_.push_back(second_.weight.item<double>());
  }

  void evaluate() {
    const auto held_out = inputs(7);
    auto evaluation = run_->evaluate(held_out);
    for (auto& batch : evaluation) evaluation.add_mean("loss", model_.mean_loss(batch), batch.size(0));
    numbers_.push_back(evaluation.finish().metrics["loss"]);
  }

  Group group_;
  const Program& program_;
  const Start& start_;
  Line model_;
  torch::optim::SGD optimizer_;
  OneWeight second_;
  torch::optim::SGD second_optimizer_;
  std::optional<Run> run_;
  std::optional<Trainee> trainee_, second_trainee_;
  std::optional<Parts<double>> parts_;
  std::int64_t first_ = 0;
  std::int64_t updated_ = -1;
  bool had_mishap_ = false;
  std::vector<double> numbers_;
};

}  // namespace random_program
